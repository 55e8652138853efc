# Stopping for something that is missing, with the command that installs it.

function(sievelet_missing what package)
  message(FATAL_ERROR "sievelet needs ${what}. On Debian or Ubuntu:\n"
                      "  sudo apt-get install ${package}\n"
                      "In a checkout, `make packages` installs all that the build needs.")
endfunction()

# For before `project`, whose own message would not say what to do.
function(sievelet_check_for_compiler)
  find_program(any_compiler NAMES c++ g++ clang++ NO_CACHE)
  if(NOT (any_compiler OR CMAKE_CXX_COMPILER OR CMAKE_TOOLCHAIN_FILE OR DEFINED ENV{CXX}))
    sievelet_missing("a C++20 compiler" g++)
  endif()
endfunction()
