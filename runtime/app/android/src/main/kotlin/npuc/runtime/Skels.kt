package npuc.runtime

import java.io.File
import java.io.IOException

/** The parts of Qualcomm's runtime that run on the NPU, which reads them only from files. */
internal object Skels {
    private const val SYSTEMS = "/vendor/dsp/cdsp;/vendor/lib/rfsa/adsp;/system/lib/rfsa/adsp;/dsp"

    /** Where the NPU should look. The app's own come first, since they match its other libraries. */
    fun searchPath(libraries: File?, writable: File?): String? =
        listOfNotNull(unpack(writable), libraries).ifEmpty { null }?.joinToString(";", postfix = ";$SYSTEMS")

    /** qnn.gradle packs them. The index has their checksums, so an update gets another folder. */
    @Synchronized
    private fun unpack(writable: File?): File? {
        val index = resource("index")?.use { it.readBytes().decodeToString() } ?: return null
        val home = File(writable ?: File(System.getProperty("java.io.tmpdir") ?: "."), "npuc-skels")
        val folder = File(home, Integer.toHexString(index.hashCode()))
        home.listFiles()?.filter { it != folder }?.forEach { it.deleteRecursively() }
        folder.mkdirs()
        for (name in index.trim().lines().map { it.substringBefore(' ') }) {
            val file = File(folder, "lib$name.so")
            if (file.exists()) continue
            val partial = File.createTempFile(name, null, folder)
            try {
                checkNotNull(resource(name)).use { packed -> partial.outputStream().use { packed.copyTo(it); it.fd.sync() } }
                if (!partial.renameTo(file)) throw IOException("cannot write $file")
            } finally {
                partial.delete()
            }
        }
        return folder
    }

    private fun resource(name: String) = Skels::class.java.getResourceAsStream("/npuc/skels/$name")
}
