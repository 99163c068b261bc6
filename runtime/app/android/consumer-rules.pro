# The JNI layer finds these by name.
-keep class npuc.runtime.Native { native <methods>; }
