// Transcribes as an app would, and prints the text. Arguments: a bundle, and a file of samples.
import java.io.File
import java.nio.ByteBuffer
import java.nio.ByteOrder
import kotlinx.coroutines.*
import npuc.runtime.*

fun main(words: Array<String>) = runBlocking {
    val stored = ByteBuffer.wrap(File(words[1]).readBytes()).order(ByteOrder.LITTLE_ENDIAN).asFloatBuffer()
    val samples = FloatArray(stored.remaining()).also { stored.get(it) }
    Model.open(File(words[0]), threads = 1).use { model ->
        check(model.transcribe(FloatArray(40_000)) == Transcript("", null, emptyList()))
        check(refusal { model.transcribe(samples, Hearing(language = "xx")) } == NpucException.Kind.REQUEST)
        val transcript = model.transcribe(samples, Hearing(language = "de", prompt = "ab"))
        check(transcript.language == "de" && transcript.segments.last().end > 1)
        println(transcript.text)
    }
}
