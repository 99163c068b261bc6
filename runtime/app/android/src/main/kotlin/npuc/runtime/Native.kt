package npuc.runtime

/** What jni.c has. Those that return an `Int` return an `npuc_result`. */
internal object Native {
    const val CHAT = 0
    const val COMPLETE = 1
    const val CONTINUE = 2
    const val PREPARE = 3
    const val COUNT = 4

    init {
        System.loadLibrary("npuc-jni")
    }

    /** Fills `opened` with the handle, the context's size, and the cause of any fallback. */
    @JvmStatic external fun open(
        texts: ByteArray, starts: IntArray, numbers: LongArray, progress: java.util.function.DoubleConsumer,
        opened: LongArray,
    ): Int

    @JvmStatic external fun chosen(handle: Long, why: Boolean): ByteArray
    @JvmStatic external fun converse(handle: Long, opened: LongArray): Int

    @JvmStatic external fun start(
        handle: Long, kind: Int, texts: ByteArray, starts: IntArray, tokens: IntArray,
        numbers: DoubleArray, choices: IntArray, seed: Long, images: Array<ByteArray>, shapes: IntArray,
    ): Int

    @JvmStatic external fun takesImages(handle: Long): Boolean

    /** Fills `facts` with the result, the token, the ending, and the three counts of [Counts]. */
    @JvmStatic external fun next(handle: Long, facts: IntArray): ByteArray
    @JvmStatic external fun transfer(handle: Long, path: ByteArray, saves: Boolean): Int
    @JvmStatic external fun size(handle: Long, reranks: Boolean): Int
    @JvmStatic external fun read(
        handle: Long, texts: ByteArray, starts: IntArray, flags: BooleanArray, dimensions: Int, results: FloatArray,
    ): Int
    @JvmStatic external fun transcribe(
        handle: Long, samples: FloatArray, texts: ByteArray, starts: IntArray, translate: Boolean,
        timestamps: Boolean, facts: LongArray,
    ): ByteArray
    @JvmStatic external fun segment(segments: Long, index: Int, times: DoubleArray): ByteArray
    @JvmStatic external fun cancel(handle: Long)
    @JvmStatic external fun close(handle: Long)
    @JvmStatic external fun error(): ByteArray

    /** Must run on the thread that made the call. */
    fun check(result: Int) {
        if (result > 0) throw NpucException(NpucException.Kind.entries[result - 1], error().decodeToString())
    }

    /** The texts' bytes, each followed by a NUL; and where each starts, and the last ends. */
    fun pack(texts: List<String>): Pair<ByteArray, IntArray> {
        val bytes = java.io.ByteArrayOutputStream()
        val ends = texts.map { bytes.write(it.encodeToByteArray() + 0); bytes.size() }
        return bytes.toByteArray() to intArrayOf(0) + ends
    }

    fun choicesOf(settings: Settings): IntArray = with(settings) {
        intArrayOf(if (seed != null) 1 else 0, if (dropTurns) 1 else 0, drafter.ordinal, if (parallelToolCalls) 0 else 1, stop.size)
    }

    fun textsOf(settings: Settings): List<String> = with(settings) {
        val functions = tools.joinToString(",", "[", "]") {
            val named = mapOf("name" to it.name, "description" to it.description, "strict" to it.strict)
            """${jsonOf(named).dropLast(1)},"parameters":${it.parameters}}"""
        }
        // An empty text stands for null, so one that really is empty must fail as a space does.
        val (schema, adapter) = listOf(jsonSchema, adapter).map { it?.ifEmpty { " " } ?: "" }
        listOf(jsonOf(templateVariables), schema, functions, toolChoice, adapter)
    }

    fun pieceOf(texts: ByteArray, facts: IntArray): Piece {
        val groups = String(texts, Charsets.ISO_8859_1).split('\u00FE').map { group ->
            group.split('\u00FF').dropLast(1).map { it.toByteArray(Charsets.ISO_8859_1).decodeToString() }
        }
        val calls = groups.drop(1).map { ToolCall(it[0], it[1], it[2], it.drop(3).chunked(2).associate { (k, v) -> k to v }) }
        val (own, ending) = groups[0] to Ending.entries.getOrNull(facts[2] - 1)
        val reply = ending?.let { Reply(own[2], own[3], calls, own[4].ifEmpty { null }, Message(own[5], own[6])) }
        return Piece(facts[1].takeIf { it >= 0 }, own[0], ending, Counts(facts[3], facts[4], facts[5]), own[1], reply)
    }

    fun jsonOf(value: Any?): String = when (value) {
        null, is Boolean, is Number -> value.toString()
        is String -> value.map { "\\u" + it.code.toString(16).padStart(4, '0') }.joinToString("", "\"", "\"")
        is Iterable<*> -> value.joinToString(",", "[", "]") { jsonOf(it) }
        is Map<*, *> -> value.entries.joinToString(",", "{", "}") { "${jsonOf("${it.key}")}:${jsonOf(it.value)}" }
        else -> throw IllegalArgumentException("a template variable cannot be a ${value::class}")
    }
}
