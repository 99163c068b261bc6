package npuc.runtime

import java.io.File
import java.util.concurrent.locks.ReentrantReadWriteLock
import kotlin.concurrent.read
import kotlin.concurrent.write
import kotlinx.coroutines.CancellationException
import kotlinx.coroutines.Dispatchers
import kotlinx.coroutines.NonCancellable
import kotlinx.coroutines.async
import kotlinx.coroutines.coroutineScope
import kotlinx.coroutines.ensureActive
import kotlinx.coroutines.flow.Flow
import kotlinx.coroutines.flow.flow
import kotlinx.coroutines.withContext

/**
 * A bundle that npuc compiled, with one KV cache: [conversation] gives another. Any thread may use it,
 * and none is blocked but by [close].
 *
 * A reply is a cold flow: collecting it starts it, and cancelling the collector stops it after the
 * step that is running. Starting another ends it with [Ending.CANCELLED].
 */
class Model private constructor(private var handle: Long, val contextSize: Int, val chosen: Choice) : AutoCloseable {
    // `calls` is held through each native call. A cancel must get past it, but not past a close.
    private val calls = Any()
    private val lifetime = Any()
    private val closing = ReentrantReadWriteLock()
    @Volatile private var current: Any? = null

    /** Whether a [Message] may have images. */
    val takesImages = Native.takesImages(handle)

    /**
     * Another cache and reply over the same weights, which go with the last to be closed. Replies of
     * different conversations run at once, taking turns a step at a time.
     */
    suspend fun conversation(): Model = opening { opened ->
        closing.read {
            check(handle != 0L) { "the model is closed" }
            Native.converse(handle, opened)
        }
    }.let { Model(it[0], contextSize, chosen) }

    /** How many tokens [chat] would read, even if the context cannot hold them. A reply goes on. */
    suspend fun countTokens(messages: List<Message>, settings: Settings = Settings()): Int =
        count(textsOf(messages), settings, messages)

    /** The same, for [complete]. */
    suspend fun countTokens(text: String): Int = count(listOf(text), Settings())

    /** What the chat shares with the last one is not read again. */
    fun chat(messages: List<Message>, settings: Settings = Settings()): Flow<Piece> =
        reply(Native.CHAT, textsOf(messages), settings, chat = messages.toList())

    /** Continues the text as it is, with no chat template. */
    fun complete(text: String, settings: Settings = Settings()): Flow<Piece> =
        reply(Native.COMPLETE, listOf(text), settings)

    fun complete(tokens: IntArray, settings: Settings = Settings()): Flow<Piece> =
        reply(Native.CONTINUE, emptyList(), settings, tokens.copyOf())

    /** Reads the messages that a chat will begin with, such as a long system prompt. */
    suspend fun prepare(messages: List<Message>, settings: Settings = Settings()) {
        val turn = Any()
        call(turn) { start(turn, Native.PREPARE, textsOf(messages), settings, IntArray(0), messages) }
    }

    /** A vector for each text. Short texts share a step, so give many at once. */
    suspend fun embed(texts: List<String>, reading: Reading = Reading()): List<FloatArray> {
        val numbers = read(null, texts, reading)
        val size = numbers.size / maxOf(texts.size, 1)
        return texts.indices.map { numbers.copyOfRange(it * size, (it + 1) * size) }
    }

    /** Each document's score, in their order. With several labels, a document's scores stand together. */
    suspend fun rerank(query: String, documents: List<String>, reading: Reading = Reading()): FloatArray =
        read(query, documents, reading)

    /** What is said in one channel of sound, at 16,000 samples a second from -1 to 1. */
    suspend fun transcribe(samples: FloatArray, hearing: Hearing = Hearing()): Transcript = with(hearing) {
        val turn = Any()
        call(turn) {
            check(handle != 0L) { "the model is closed" }
            val (texts, starts) = Native.pack(listOf(language ?: "", if (prompt.isBlank()) "" else " ${prompt.trim()}"))
            val (facts, times) = LongArray(3) to DoubleArray(2)
            current = turn
            val heard = Native.transcribe(handle, samples, texts, starts, translate, timestamps, facts)
            Native.check(facts[0].toInt())
            val said = List(facts[2].toInt()) {
                val text = Native.segment(facts[1], it, times).decodeToString()
                Segment(times[0], times[1], text)
            }
            val segments = said.map { it.copy(text = it.text.trim()) }
            Transcript(said.joinToString("") { it.text }.trim(), heard.decodeToString().ifEmpty { null }, segments)
        }
    }

    /** Writes the cache to a file, whole or not at all. */
    suspend fun save(file: File) = call(Any()) {
        Native.check(Native.transfer(handle, file.path.encodeToByteArray(), true))
    }

    /** A file from another bundle is refused, with [NpucException.Kind.STATE]. */
    suspend fun restore(file: File) = call(Any()) {
        Native.check(Native.transfer(handle, file.path.encodeToByteArray(), false))
        current = null
    }

    /** Ends the reply under way, whose last piece then has [Ending.CANCELLED]. */
    fun cancel() = synchronized(lifetime) { Native.cancel(handle) }

    /** Waits for the step that is running. */
    override fun close() {
        cancel()
        synchronized(calls) {
            Native.close(closing.write { synchronized(lifetime) { handle.also { handle = 0 } } })
            current = null
        }
    }

    private fun textsOf(messages: List<Message>) = messages.flatMap { listOf(it.role, it.content) }

    private suspend fun count(prompt: List<String>, settings: Settings, chat: List<Message> = emptyList()) =
        call(Any()) { -start(current, Native.COUNT, prompt, settings, IntArray(0), chat) }

    private fun start(
        turn: Any?, kind: Int, prompt: List<String>, settings: Settings, tokens: IntArray, chat: List<Message>,
    ): Int {
        check(handle != 0L) { "the model is closed" }
        val numbers = settings.numbers()
        val (texts, starts) = Native.pack(numbers.keys.toList() + Native.textsOf(settings) + settings.stop + prompt)
        val values = numbers.values.map { it.toDouble() }.toDoubleArray()
        val images = chat.flatMap { it.images }.map { it.rgb }.toTypedArray()
        val shapes = chat.flatMapIndexed { at, each -> each.images.flatMap { listOf(it.width, it.height, at) } }
        val (choices, seed) = Native.choicesOf(settings) to (settings.seed ?: 0)
        current = turn
        return Native.start(handle, kind, texts, starts, tokens, values, choices, seed, images, shapes.toIntArray())
            .also(Native::check)
    }

    private suspend fun read(query: String?, given: List<String>, reading: Reading): FloatArray = with(reading) {
        require((dimensions ?: 1) > 0) { "the dimensions must be at least 1" }
        val turn = Any()
        call(turn) {
            check(handle != 0L) { "the model is closed" }
            val (texts, starts) = Native.pack(listOf(promptName, prompt, query).map { it ?: "" } + given)
            val flags = booleanArrayOf(promptName != null, prompt != null, query != null, truncate)
            val size = minOf(Native.size(handle, query != null), dimensions ?: Int.MAX_VALUE)
            current = turn
            FloatArray(Math.multiplyExact(given.size, size)).also {
                Native.check(Native.read(handle, texts, starts, flags, dimensions ?: 0, it))
            }
        }
    }

    private fun next(turn: Any): Piece {
        if (current !== turn) return Piece(null, "", Ending.CANCELLED, Counts(0, 0, 0))
        val facts = IntArray(6)
        val texts = Native.next(handle, facts)
        val (result, _, ending) = facts
        if (result != 0 || ending != 0) current = null
        Native.check(result)
        return Native.pieceOf(texts, facts)
    }

    private fun reply(
        kind: Int, prompt: List<String>, settings: Settings,
        tokens: IntArray = IntArray(0), chat: List<Message> = emptyList(),
    ) = flow {
        val turn = Any()
        try {
            call(turn) { start(turn, kind, prompt, settings, tokens, chat) }
            do {
                val piece = call(turn) { next(turn) }
                emit(piece)
            } while (piece.ending == null)
        } finally {
            // A reply that is left open would keep the NPU at its highest clocks.
            if (current === turn) withContext(NonCancellable) {
                call(turn) { if (current === turn) { cancel(); runCatching { next(turn) } } }
            }
        }
    }

    private suspend fun <T> call(turn: Any, block: () -> T): T = coroutineScope {
        // The library fails a call that is cancelled, which must not fail the caller's scope too.
        val work = async(Dispatchers.IO) {
            runCatching { synchronized(calls, block) }.onFailure { ensureActive() }.getOrThrow()
        }
        try {
            work.await()
        } catch (stopped: CancellationException) {
            if (current === turn) cancel()
            throw stopped
        }
    }

    companion object {
        /**
         * Opens a bundle that `npuc deploy --app` wrote. Of several, it takes the one for this phone's
         * NPU, or else the CPU's: see [chosen]. [soc] names one instead.
         *
         * @param folder may be within a zip, as `File(applicationInfo.sourceDir + "!/assets/bundle")` is
         * @param libraries where Qualcomm's libraries are: `applicationInfo.nativeLibraryDir`
         * @param receipts a writable folder such as `cacheDir`, so that large files are checked once
         * @param emulate runs NPU graphs on Qualcomm's emulator, on an x86 desktop
         * @param within the zip that has [folder] in it
         * @param npuMemory the bytes that all open models may hold there; 0 keeps the app's budget
         * @param progress is given the share that has loaded, from 0 to 1, on the loading thread
         */
        suspend fun open(
            folder: File,
            libraries: File? = null,
            receipts: File? = null,
            threads: Int = 0,
            soc: String? = null,
            emulate: Boolean = false,
            within: Zip? = null,
            npuMemory: Long = 0,
            progress: (Double) -> Unit = {},
        ): Model {
            require(npuMemory >= 0) { "npuMemory must be 0 or more" }
            val zip = within?.run { longArrayOf(1, descriptor.toLong(), offset, length) } ?: LongArray(4)
            val numbers = longArrayOf(threads.toLong(), if (emulate) 1 else 0, npuMemory) + zip
            val (handle, contextSize, cause) = opening { opened ->
                val paths = listOf(folder.path, soc, receipts?.path, Skels.searchPath(libraries, receipts))
                val (texts, starts) = Native.pack(paths.map { it ?: "" })
                Native.open(texts, starts, numbers, { progress(it) }, opened)
            }
            val (name, reason) = listOf(false, true).map { Native.chosen(handle, it).decodeToString() }
            val fallback = NpucException.Kind.entries.getOrNull(cause.toInt() - 1)?.let { NpucException(it, reason) }
            return Model(handle, contextSize.toInt(), Choice(name, fallback))
        }

        /** What a cancelled caller can no longer take is closed. */
        private suspend fun opening(open: (LongArray) -> Int): LongArray {
            val opened = LongArray(3)
            try {
                withContext(Dispatchers.IO) { Native.check(open(opened)) }
            } catch (stopped: CancellationException) {
                Native.close(opened[0])
                throw stopped
            }
            return opened
        }
    }
}
