// Hears a question, retrieves a note, calls a tool and answers, as examples/assistant does.
// Arguments: the `bundles` of an app with the three models, and a file of samples.
// It prints the note's number, the call's arguments, and the tokens of the answer.
import java.io.File
import java.nio.ByteBuffer
import java.nio.ByteOrder
import kotlinx.coroutines.*
import kotlinx.coroutines.flow.*
import npuc.runtime.*

private const val CITY = """{"type": "object", "properties": {"city": {"type": "string", "maxLength": 8}},
    "required": ["city"], "additionalProperties": false}"""

fun main(words: Array<String>) = runBlocking {
    val stored = ByteBuffer.wrap(File(words[1]).readBytes()).order(ByteOrder.LITTLE_ENDIAN).asFloatBuffer()
    val samples = FloatArray(stored.remaining()).also { stored.get(it) }
    val (hears, embedder, model) = listOf("hears", "embedder", "bundle").map { Model.open(File(words[0], it), threads = 1) }

    val question = hears.transcribe(samples, Hearing(language = "de")).text.take(20)
    val notes = listOf("Ana lives in Oslo.", "The key is under the mat.", "Où? 😀")
    val vectors = embedder.embed(notes + question, Reading(truncate = true))
    val best = notes.indices.maxBy { vectors[it].zip(vectors.last()) { a, b -> a * b }.sum() }

    val chat = mutableListOf(Message.system(notes[best]), Message.user(question))
    val settings = Settings(tools = listOf(Tool("weather", "Where it rains.", CITY), Tool("time")))
    val asked = model.chat(chat, settings.copy(toolChoice = "weather")).last().reply!!
    val call = asked.toolCalls.single()
    check(call.name == "weather" && call.values.keys == setOf("city") && asked.text == "" && asked.fault == null)
    chat += listOf(asked.message, Message.tool("dry"))
    val answer = model.chat(chat, settings.copy(maxTokens = 8)).toList()
    check(answer.last().reply!!.text == answer.joinToString("") { it.text })

    val exact = Settings(jsonSchema = """{"const": "é😀;"}""")
    check(model.chat(chat, exact).last().reply!!.text == "\"é😀;\"")
    check(model.chat(chat, exact.copy(maxTokens = 2)).last().reply!!.fault != null)
    check(refusal { model.chat(chat, exact.copy(stop = listOf(";"))).collect() } == NpucException.Kind.SCHEMA)
    check(refusal { model.chat(chat, Settings(jsonSchema = "")).collect() } == NpucException.Kind.REQUEST)
    listOf(hears, embedder, model).forEach(Model::close)
    println("[$best, ${call.arguments}, ${answer.tokens()}]")
}
