import org.jetbrains.kotlin.gradle.dsl.JvmTarget
import org.jetbrains.kotlin.gradle.tasks.KotlinCompile

plugins { id("com.android.library") }

// From version 9, Android's plugin compiles Kotlin itself.
if (extensions.findByName("kotlin") == null) apply(plugin = "org.jetbrains.kotlin.android")

android {
    namespace = "npuc.runtime"
    compileSdk = 35

    defaultConfig {
        minSdk = 26
        ndk { abiFilters += "arm64-v8a" }
        externalNativeBuild { cmake { targets += listOf("npuc", "npuc-jni") } }
        consumerProguardFiles("consumer-rules.pro")
    }
    externalNativeBuild { cmake { path = file("../CMakeLists.txt") } }
    compileOptions {
        sourceCompatibility = JavaVersion.VERSION_17
        targetCompatibility = JavaVersion.VERSION_17
    }
}

tasks.withType<KotlinCompile>().configureEach { compilerOptions.jvmTarget.set(JvmTarget.JVM_17) }

dependencies { api("org.jetbrains.kotlinx:kotlinx-coroutines-core:1.9.0") }

// Qualcomm's runtime, which refuses binaries from a newer SDK than itself.
extra["qnnCoordinates"] = "com.qualcomm.qti:qnn-runtime:@QNN_VERSION@"
extra["qnnHtpVersions"] = "@HTP_VERSIONS@"
apply(from = "qnn.gradle")
androidComponents.onVariants { variant ->
    val take = tasks.named("takeQnn")
    variant.sources.jniLibs?.addGeneratedSourceDirectory(take) { it.property("libraries") as DirectoryProperty }
    variant.sources.resources?.addGeneratedSourceDirectory(take) { it.property("resources") as DirectoryProperty }
}
