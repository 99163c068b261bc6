package npuc.runtime

/** Its content is always text, even where it spells one of the model's control tokens. */
data class Message(val role: String, val content: String) {
    companion object {
        fun system(content: String) = Message("system", content)
        fun user(content: String) = Message("user", content)
        fun assistant(content: String) = Message("assistant", content)
    }
}

enum class Drafter { DEFAULT, NONE, LOOKAHEAD, RETRIEVAL }

/** These mean what `npuc run`'s flags do, and have its defaults. */
data class Settings(
    val maxTokens: Int = 256,
    val temperature: Double = 0.0,
    val topK: Int = 0,
    val topP: Double = 1.0,
    val minP: Double = 0.0,
    val repetitionPenalty: Double = 1.0,
    val presencePenalty: Double = 0.0,
    val frequencyPenalty: Double = 0.0,
    val seed: Long? = null,
    val stop: List<String> = emptyList(),
    /** As in `mapOf("enable_thinking" to false)`. */
    val templateVariables: Map<String, Any?> = emptyMap(),
    /** If the context is nearly full, leave out the oldest turns. See [Counts.droppedMessages]. */
    val dropTurns: Boolean = false,
    val drafter: Drafter = Drafter.DEFAULT,
) {
    /** By their names in npuc.h. */
    internal fun numbers(): Map<String, Number> = mapOf(
        "max_tokens" to maxTokens,
        "temperature" to temperature,
        "top_k" to topK,
        "top_p" to topP,
        "min_p" to minP,
        "repetition_penalty" to repetitionPenalty,
        "presence_penalty" to presencePenalty,
        "frequency_penalty" to frequencyPenalty,
    )
}

/** These mean what `npuc embed`'s flags do. */
data class Reading(
    /** One of the model's saved prompts, such as "query". Null takes its default, if it has one. */
    val promptName: String? = null,
    val prompt: String? = null,
    /** Without it, a text that is too long fails with [NpucException.Kind.CONTEXT]. */
    val truncate: Boolean = false,
    /** How many numbers of each embedding to keep. Null keeps them all. */
    val dimensions: Int? = null,
)

/** These mean what the flags of `npuc run --audio` do. */
data class Hearing(
    /** A code, such as "de". Null detects it. */
    val language: String? = null,
    val translate: Boolean = false,
    /** Without it, a sound of up to 30 seconds is one segment. */
    val timestamps: Boolean = false,
    /** Words to expect, such as names. */
    val prompt: String = "",
)

/** Its times are in seconds. */
data class Segment(val start: Double, val end: Double, val text: String)

/** The language is null if it was to be detected, and nobody spoke. */
data class Transcript(val text: String, val language: String?, val segments: List<Segment>)

enum class Ending { STOP_TOKEN, STOP_STRING, MAX_TOKENS, CONTEXT_FULL, CANCELLED }

data class Counts(
    val promptTokens: Int,
    /** Those of the prompt that the cache held. */
    val reusedTokens: Int,
    /** From the first after the system's. Remove them from your list, to keep the next turn quick. */
    val droppedMessages: Int,
)

/** A token, and the whole characters that it completes. The last piece has an [ending]. */
data class Piece(val token: Int?, val text: String, val ending: Ending?, val counts: Counts)

/** The model can still be used after one. npuc.h describes each kind. */
class NpucException(val kind: Kind, message: String) : Exception(message) {
    enum class Kind { REQUEST, CONTEXT, DAMAGED, VERSION, CHIP, LIBRARY, QNN, MEMORY, LOGITS, STATE }
}

/** A zip or an APK that is part of an open file, as an `AssetFileDescriptor` is. It may be closed after [Model.open]. */
data class Zip(val descriptor: Int, val offset: Long = 0, val length: Long = -1)

/** Which of an app's bundles was opened: a SoC's, such as "SM8650", or "cpu". */
data class Choice(
    val soc: String,
    /** What kept the model off the NPU, if it fell back to the CPU. */
    val fallbackCause: NpucException?,
)
