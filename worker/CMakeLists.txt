add_subdirectory(runtime)
add_subdirectory(engine)
add_subdirectory(launcher)
add_subdirectory(daemon)
