// Chats about an image as an app would, and prints the tokens. Arguments: a bundle, and 64 by 48 RGBA pixels.
import java.io.File
import java.nio.ByteBuffer
import kotlinx.coroutines.*
import kotlinx.coroutines.flow.toList
import npuc.runtime.*

fun main(words: Array<String>) = runBlocking {
    val stored = ByteBuffer.wrap(File(words[1]).readBytes()).asIntBuffer()
    val image = Image.ofArgb(IntArray(stored.remaining()) { stored.get(it).rotateRight(8) }, 64, 48)
    check(runCatching { Image(image.rgb, 64, 49) }.exceptionOrNull() is IllegalArgumentException)
    Model.open(File(words[0]), threads = 1).use { model ->
        check(model.takesImages)
        val chat = listOf(Message.system("Look."), Message.user("Où?", listOf(image, image)))
        val settings = Settings(maxTokens = 6, maxTiles = 1)
        model.prepare(chat, settings)
        val pieces = model.chat(chat, settings).toList()
        check(pieces.last().counts.reusedTokens == model.countTokens(chat, settings) - 1)
        check(refusal { model.chat(listOf(Message.user("?", List(40) { image }))).toList() } == NpucException.Kind.CONTEXT)
        println(pieces.map { it.token })
    }
}
