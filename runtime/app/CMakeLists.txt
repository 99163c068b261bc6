# Builds libnpuc, and the npuc-chat example. An app adds this folder, and links to the target `npuc`.
cmake_minimum_required(VERSION 3.18)

# One library runs every bundle, so of several deployed projects in a build, the first serves all.
file(SHA256 "${CMAKE_CURRENT_LIST_DIR}/include/npuc.h" header)
if(TARGET npuc)
  get_target_property(first_header npuc NPUC_HEADER)
  if(NOT header STREQUAL first_header)
    get_target_property(first npuc SOURCE_DIR)
    message(FATAL_ERROR "${first} and ${CMAKE_CURRENT_LIST_DIR} hold different versions of libnpuc: "
                        "run `npuc deploy --app` again for both")
  endif()
  return()
endif()
project(npuc LANGUAGES C)

if(NOT CMAKE_C_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "libnpuc needs GCC or Clang")
endif()
option(NPUC_JNI "Build the JNI layer, which Android's Kotlin class calls" ${ANDROID})

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
# The kernels are far too slow unoptimized, even for a debug build. Contraction would round
# differently on each instruction set, and on Arm, GCC's early scheduler spills registers.
add_compile_options(-O2 -fno-math-errno -ffp-contract=off $<$<C_COMPILER_ID:GNU>:-fno-schedule-insns>)
if(ANDROID)
  # Phones may have 16 KB pages, which NDKs before r28 must be told.
  add_link_options(-Wl,-z,max-page-size=16384)
endif()

file(GLOB sources CONFIGURE_DEPENDS src/*/*.c)
add_library(npuc SHARED ${sources})
set_target_properties(npuc PROPERTIES NPUC_HEADER ${header})
target_include_directories(npuc PUBLIC include PRIVATE src)
target_compile_definitions(npuc PRIVATE NPUC_BUILD_SHARED)
if(NOT WIN32)
  find_package(Threads REQUIRED)
  target_link_libraries(npuc PRIVATE Threads::Threads ${CMAKE_DL_LIBS} m)
endif()

# The library loads llguidance, if it is there, to keep a reply to a schema. On Android it is in jniLibs.
set(engine "${CMAKE_CURRENT_LIST_DIR}/llguidance/${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR}/libllguidance.so")
if(NOT EXISTS "${engine}")
  set(engine OFF)
endif()
set(NPUC_LLGUIDANCE "${engine}" CACHE FILEPATH "llguidance's shared library, to put beside libnpuc; or OFF")
if(NPUC_LLGUIDANCE)
  set_target_properties(npuc PROPERTIES BUILD_RPATH "$ORIGIN" INSTALL_RPATH "$ORIGIN")
  add_custom_command(TARGET npuc POST_BUILD VERBATIM
    COMMAND "${CMAKE_COMMAND}" -E copy_if_different "${NPUC_LLGUIDANCE}" "$<TARGET_FILE_DIR:npuc>")
endif()

add_executable(npuc-chat chat.c)
target_link_libraries(npuc-chat PRIVATE npuc)

if(NPUC_JNI)
  add_library(npuc-jni SHARED android/src/main/cpp/jni.c)
  target_link_libraries(npuc-jni PRIVATE npuc $<$<BOOL:${ANDROID}>:log>)
  if(NOT ANDROID)
    find_path(JNI_INCLUDE jni.h HINTS "$ENV{JAVA_HOME}/include" REQUIRED)
    string(TOLOWER "${CMAKE_SYSTEM_NAME}" system)
    target_include_directories(npuc-jni PRIVATE "${JNI_INCLUDE}" "${JNI_INCLUDE}/${system}")
  endif()
endif()
