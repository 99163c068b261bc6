// Opens an app that has a fallback as a phone with no NPU would, and prints why it got the CPU.
// Arguments: a writable folder. Standard input is a zip with the bundle as `in`.
import java.io.File
import kotlinx.coroutines.*
import kotlinx.coroutines.flow.*
import npuc.runtime.*

fun main(words: Array<String>) = runBlocking {
    val (cache, shares) = File(words[0]) to mutableListOf<Double>()
    val outdated = File(cache, "npuc-skels/0").apply { mkdirs() }
    suspend fun open(progress: (Double) -> Unit) =
        Model.open(File("in"), receipts = cache, threads = 1, within = Zip(0), npuMemory = 1, progress = progress)

    open { shares += it }.use { model ->
        val seen = shares.size
        check(shares.first() == 0.0 && shares.last() == 1.0)
        check(model.complete("Hi", brief).last().ending != null && shares.size == seen)
        check(model.conversation().use { it.chosen } == model.chosen)
        println("${model.chosen.soc} ${model.chosen.fallbackCause?.kind} ${model.chosen.fallbackCause?.message}")
    }
    check(runCatching { open { error("mine") } }.exceptionOrNull()?.message == "mine")
    check(!outdated.exists() && cache.walk().single { it.name == "libQnnHtpV68Skel.so" }.readText() == "a skel")
}
