<?xml version="1.0" encoding="utf-8"?>
<manifest xmlns:android="http://schemas.android.com/apk/res/android">
    <!-- An app that targets Android 17 may use the NPU only if it says so. Phones without one can still install it. -->
    <uses-feature android:name="android.hardware.npu" android:required="false" />
    <application>
        <!-- The way to the NPU. From Android 12, an app may load it only if it says so here. -->
        <uses-native-library android:name="libcdsprpc.so" android:required="false" />
    </application>
</manifest>
