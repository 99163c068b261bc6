package npuc.runtime

/** Its content is always text, even where it spells one of the model's control tokens. Images come before it. */
data class Message(val role: String, val content: String, val images: List<Image> = emptyList()) {
    companion object {
        fun system(content: String) = Message("system", content)
        fun user(content: String, images: List<Image> = emptyList()) = Message("user", content, images)
        fun assistant(content: String) = Message("assistant", content)

        /** The result of a call. Those of a [Reply] are answered in their order, after its message. */
        fun tool(content: String) = Message("tool", content)
    }
}

/** A function that the model may ask for. `parameters` is a JSON Schema, and `strict` keeps calls to it. */
data class Tool(val name: String, val description: String = "", val parameters: String = "null", val strict: Boolean = false)

/** `arguments` is a JSON object. In `values`, a string stands as its text, and any other value as JSON. */
data class ToolCall(val id: String, val name: String, val arguments: String, val values: Map<String, String>)

/** A reply that has ended. */
data class Reply(
    val text: String,
    val reasoning: String,
    val toolCalls: List<ToolCall>,
    /** Why it does not fit its schema, if it was cut short. Otherwise that is [NpucException.Kind.SCHEMA]. */
    val fault: String?,
    /** The chat's next message. */
    val message: Message,
)

/** Lines from the top, with a byte each of red, green and blue a pixel. The model resizes it. */
class Image(val rgb: ByteArray, val width: Int, val height: Int) {
    init {
        require(width > 0 && height > 0 && rgb.size % 3 == 0 && rgb.size / 3L == width.toLong() * height) {
            "${rgb.size} bytes are not an RGB image of $width by $height"
        }
    }

    companion object {
        /** From colours as `Bitmap.getPixels` gives them. What is transparent goes on white. */
        fun ofArgb(colours: IntArray, width: Int, height: Int): Image {
            val rgb = ByteArray(Math.multiplyExact(colours.size, 3)) {
                val colour = colours[it / 3]
                val level = colour shr (16 - it % 3 * 8) and 255
                (255 - ((255 - level) * (colour ushr 24) + 127) / 255).toByte()
            }
            return Image(rgb, width, height)
        }
    }
}

enum class Drafter { DEFAULT, NONE, LOOKAHEAD, RETRIEVAL, MODEL }

/** These mean what `npuc run`'s flags do, and have its defaults. */
data class Settings(
    /** Usually 256, or the rest of the context for a reply that is kept to a schema. */
    val maxTokens: Int = USUAL_TOKENS,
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
    /** A JSON Schema. This needs llguidance in the app, as do a required tool and a strict one. */
    val jsonSchema: String? = null,
    val tools: List<Tool> = emptyList(),
    /** Or "none", "required", or a tool's name. */
    val toolChoice: String = "auto",
    val parallelToolCalls: Boolean = true,
    /** The most tiles that an image is cut into. 0 leaves that to the model. */
    val maxTiles: Int = 0,
    /** The name of one that `npuc deploy --adapter` put in the bundle, or the path of its file. */
    val adapter: String? = null,
    val adapterStrength: Double = 1.0,
) {
    /** By their names in npuc.h. */
    internal fun numbers(): Map<String, Number> = mapOf<String, Number>(
        "max_tokens" to maxTokens,
        "max_tiles" to maxTiles,
        "temperature" to temperature,
        "top_k" to topK,
        "top_p" to topP,
        "min_p" to minP,
        "repetition_penalty" to repetitionPenalty,
        "presence_penalty" to presencePenalty,
        "frequency_penalty" to frequencyPenalty,
        "adapter_strength" to adapterStrength,
    ).filterNot { it.key == "max_tokens" && maxTokens == USUAL_TOKENS }

    companion object {
        const val USUAL_TOKENS = Int.MIN_VALUE
    }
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

/** A token, and what it adds to the answer or to the reasoning. The last has an [ending], and the whole [reply]. */
data class Piece(
    val token: Int?,
    val text: String,
    val ending: Ending?,
    val counts: Counts,
    val reasoning: String = "",
    val reply: Reply? = null,
)

/** The model can still be used after one. npuc.h describes each kind. */
class NpucException(val kind: Kind, message: String) : Exception(message) {
    enum class Kind { REQUEST, CONTEXT, DAMAGED, VERSION, CHIP, LIBRARY, QNN, MEMORY, LOGITS, STATE, SCHEMA }
}

/** A zip or an APK that is part of an open file, as an `AssetFileDescriptor` is. It may be closed after [Model.open]. */
data class Zip(val descriptor: Int, val offset: Long = 0, val length: Long = -1)

/** Which of an app's bundles was opened: a SoC's, such as "SM8650", or "cpu". */
data class Choice(
    val soc: String,
    /** What kept the model off the NPU, if it fell back to the CPU. */
    val fallbackCause: NpucException?,
)
