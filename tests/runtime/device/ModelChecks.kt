// Uses the Kotlin class as an app would, and prints its reply's tokens.
// Arguments: an app's bundle, a file for its cache, and another bundle's saved cache if there is one.
import java.io.File
import kotlinx.coroutines.*
import kotlinx.coroutines.flow.*
import npuc.runtime.*

val system = Message.system("Be brief.")
val chat = listOf(system, Message.user("Où? 😀"))
val brief = Settings(maxTokens = 8, temperature = 0.7, seed = 3, repetitionPenalty = 1.2)

fun List<Piece>.tokens() = mapNotNull { it.token }

suspend fun refusal(work: suspend () -> Unit) =
    try { work(); error("it was not refused") } catch (refused: NpucException) { refused.kind }

fun main(words: Array<String>) = runBlocking {
    val (folder, saved) = words.map(::File)
    suspend fun open() = Model.open(folder, threads = 1, emulate = true)

    val whole = open().use { model ->
        val whole = model.chat(chat, brief).toList()
        check(whole.map { it.ending } == List(7) { null } + Ending.MAX_TOKENS)

        check(model.chat(chat, brief).take(2).toList().tokens() == whole.tokens().take(2))
        val cut = model.chat(chat, brief).onEach { withContext(Dispatchers.Default) { model.cancel() } }
        check(cut.toList().map { it.ending } == listOf(null, Ending.CANCELLED))
        val begun = CompletableDeferred<Unit>()
        val job = launch { model.chat(chat, brief.copy(maxTokens = 999)).collect { begun.complete(Unit) } }
        begun.await()
        job.cancelAndJoin()
        check(job.isCancelled && model.chat(chat, brief).toList().tokens() == whole.tokens())

        val stop = whole.last { it.text.isNotEmpty() && '\u0000' !in it.text }.text
        val stopped = model.chat(chat, brief.copy(stop = listOf(stop))).toList()
        check(stopped.joinToString("") { it.text } == whole.joinToString("") { it.text }.substringBefore(stop))
        val ofText = model.complete("éa", brief).first().counts
        val start = if (ofText.promptTokens > 3) intArrayOf(256) else intArrayOf()
        val ofIds = model.complete(start + intArrayOf(195, 169, 97), brief).first().counts
        check(ofIds.reusedTokens == ofText.promptTokens - 1)
        check(refusal { model.complete("a".repeat(model.contextSize + 1)).collect() } == NpucException.Kind.CONTEXT)
        val variables = brief.copy(templateVariables = mapOf("a" to listOf(1, "\"😀", null, false)))
        check(model.chat(chat, variables).first().token == whole[0].token)

        // A second conversation runs meanwhile, and counting tokens ends no reply.
        model.conversation().use { other ->
            val summary = async { other.complete("Sum it up", brief).toList() }
            val counted = model.chat(chat, brief).onEach { check(model.countTokens(chat) == it.counts.promptTokens) }
            check(counted.toList().tokens() == whole.tokens() && summary.await().last().ending != Ending.CANCELLED)
            check(other.countTokens("éa") == ofText.promptTokens)
        }

        model.prepare(listOf(system))
        model.save(saved)
        whole
    }

    val model = open()
    for (foreign in words.drop(2)) check(refusal { model.restore(File(foreign)) } == NpucException.Kind.STATE)
    model.restore(saved)
    val again = model.chat(chat, brief).toList()
    check(again.tokens() == whole.tokens() && again.last().counts.reusedTokens > system.content.length)
    check(model.chat(chat, brief).onEach { model.close() }.last().ending == Ending.CANCELLED)
    check(refusal { Model.open(saved) } == NpucException.Kind.DAMAGED)
    println(whole.tokens())
}
