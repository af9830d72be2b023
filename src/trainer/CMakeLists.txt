if(NOT DISTINIT_HAS_TORCH)
  return()
endif()

find_path(DISTINIT_UTF8PROC_INCLUDE_DIR utf8proc.h REQUIRED)
find_library(DISTINIT_UTF8PROC_LIBRARY utf8proc REQUIRED)

# Flags, text and files need no LibTorch, whose headers are slow to compile.
add_library(distinit_train_input STATIC batch.cpp corpus.cpp files.cpp progress.cpp recipe.cpp
                                        safetensors.cpp settings.cpp text.cpp)
target_include_directories(distinit_train_input SYSTEM PRIVATE ${DISTINIT_UTF8PROC_INCLUDE_DIR})
target_link_libraries(distinit_train_input PUBLIC distinit::distinit distinit_internal
                      PRIVATE CLI11::CLI11 ${DISTINIT_UTF8PROC_LIBRARY})

# In C++20, Clang accepts LibTorch 1.13's headers only if this one comes first.
add_library(distinit_train_torch INTERFACE)
target_link_libraries(distinit_train_torch INTERFACE distinit::torch)
target_compile_options(distinit_train_torch INTERFACE "SHELL:-include ATen/core/ivalue.h")

# These files must not use fmt: PyTorch 2 puts its own version first on the include path.
add_library(distinit_train_model STATIC bert.cpp checkpoint.cpp optimizer.cpp plain_sum.cpp
                                        train.cpp)
target_link_libraries(distinit_train_model PUBLIC distinit_train_input PRIVATE distinit_train_torch)

# A step spends its time in LibTorch and distinit, so more optimisation would only slow the build.
target_compile_options(distinit_train_input PRIVATE $<$<CONFIG:Release>:-O1>)
target_compile_options(distinit_train_model PRIVATE $<$<CONFIG:Release>:-O1>)

add_executable(distinit-train main.cpp)
target_link_libraries(distinit-train PRIVATE distinit_train_model)
distinit_install(distinit-train)
