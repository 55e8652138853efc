# Which GPUs get machine code. Any other from compute capability 8.0 runs the machine code of an
# earlier GPU of its generation, or has its driver compile the PTX at each kernel's first call.

set(SIEVELET_CUDA_ARCHITECTURES "80;90;native" CACHE STRING
    "Compute capabilities such as 86; `native` for this machine's GPUs; `all` for the wheel's")
set(SIEVELET_ALL_ARCHITECTURES 80 86 89 90 100 120)

# Sets `result` to the compute capabilities of this machine's GPUs, where they are 8.0 or later.
function(sievelet_native_architectures result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE listing RESULT_VARIABLE failed ERROR_QUIET)
  set(found "")
  if(NOT failed)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" found "${listing}")
    string(REPLACE "." "" found "${found}")
    list(FILTER found EXCLUDE REGEX "^[0-7].$")
  endif()
  set(${result} "${found}" PARENT_SCOPE)
endfunction()

# Sets `result` to SIEVELET_CUDA_ARCHITECTURES as numbers that the nvcc command in ARGN knows.
function(sievelet_choose_architectures result)
  execute_process(COMMAND ${ARGN} --list-gpu-code OUTPUT_VARIABLE listing)
  string(REGEX MATCHALL "[0-9]+" known "${listing}")
  list(FILTER known EXCLUDE REGEX "^[0-7].$")
  string(REPLACE "all" "${SIEVELET_ALL_ARCHITECTURES}" asked "${SIEVELET_CUDA_ARCHITECTURES}")
  set(chosen "")
  foreach(entry IN LISTS asked)
    if(entry STREQUAL native)
      sievelet_native_architectures(present)
      foreach(capability IN LISTS present)
        if(NOT capability IN_LIST known)
          set(capability 80)  # a GPU that is newer than nvcc runs the PTX that comes with this
        endif()
        list(APPEND chosen ${capability})
      endforeach()
    elseif(entry IN_LIST known)
      list(APPEND chosen ${entry})
    else()
      list(JOIN known ", " known)
      message(FATAL_ERROR "SIEVELET_CUDA_ARCHITECTURES asks for ${entry}; expected native, or one "
                          "that this nvcc knows: ${known}. `all` needs nvcc 12.8 or later.")
    endif()
  endforeach()
  list(REMOVE_DUPLICATES chosen)
  list(SORT chosen COMPARE NATURAL)
  set(${result} "${chosen}" PARENT_SCOPE)
endfunction()
