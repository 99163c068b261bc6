cmake_minimum_required(VERSION 3.18)
project(assistant LANGUAGES C)

set(NPUC_APP "${CMAKE_CURRENT_LIST_DIR}/app" CACHE PATH "The folder that `npuc deploy --app` wrote")
add_subdirectory("${NPUC_APP}" npuc EXCLUDE_FROM_ALL)

add_executable(assistant assistant.c)
target_link_libraries(assistant PRIVATE npuc m)
