// Arguments: a bundle that carries the adapter `a`, and that adapter's file.
// It prints the tokens of a reply under no adapter, under `a`, and under half of it.
import java.io.File
import kotlinx.coroutines.*
import kotlinx.coroutines.flow.*
import npuc.runtime.*

fun main(words: Array<String>) = runBlocking {
    val model = Model.open(File(words[0]), threads = 1)
    suspend fun reply(adapter: String?, strength: Double = 1.0) = model
        .chat(listOf(Message.user("Hi")), Settings(maxTokens = 8, adapter = adapter, adapterStrength = strength))
        .mapNotNull { it.token }.toList()

    val refusal = runCatching { reply("b") }.exceptionOrNull() as NpucException
    check(refusal.kind == NpucException.Kind.STATE)
    println(listOf(reply(null), reply("a"), reply(words[1], 0.5)))
    model.close()
}
