// Embeds and reranks as an app would, and prints the numbers. Arguments: the two models' bundles.
import java.io.File
import kotlinx.coroutines.*
import kotlinx.coroutines.flow.*
import npuc.runtime.*

private val texts = listOf("A short one", "", "Où? 😀\u0000 more", "word ".repeat(40))

fun main(words: Array<String>) = runBlocking {
    val cut = Reading(truncate = true)
    Model.open(File(words[0]), threads = 1).use { model ->
        check(model.contextSize == 64 && model.embed(emptyList()).isEmpty())
        check(refusal { model.embed(texts) } == NpucException.Kind.CONTEXT)
        check(refusal { model.rerank("Hi", texts) } == NpucException.Kind.REQUEST)
        check(refusal { model.chat(chat).collect() } == NpucException.Kind.REQUEST)
        val job = launch { model.embed(List(100_000) { texts.last() }, cut) }
        delay(300)
        job.cancelAndJoin()
        println(model.embed(texts, cut.copy(promptName = "query", dimensions = 8)).map { it.toList() })
    }
    Model.open(File(words[1]), threads = 1).use { println(it.rerank("Hi", texts, cut).toList()) }
}
