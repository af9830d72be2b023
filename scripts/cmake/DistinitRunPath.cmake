# CMake pads the build tree's run path of every installed target with colons, to make room for the
# installed one. The loader reads an empty entry as the current directory, and would load libraries
# from there. So we link with the installed run path plus the build tree's folders, and remove those
# at install time.

# Sets `result` to the folders of the third-party libraries that `target` links from inside the
# source or build tree, such as an unpacked LibTorch. CMake leaves these out of installed run paths.
function(distinit_in_tree_link_folders target result)
  set(folders "")
  set(seen "")
  set(queue ${target})
  while(NOT queue STREQUAL "")
    list(POP_FRONT queue item)
    string(REGEX REPLACE "^\\$<LINK_ONLY:(.*)>$" "\\1" item "${item}")
    if(item IN_LIST seen)
      continue()
    endif()
    list(APPEND seen "${item}")
    if(TARGET "${item}")
      get_property(linked TARGET ${item} PROPERTY LINK_LIBRARIES)
      get_property(passed_on TARGET ${item} PROPERTY INTERFACE_LINK_LIBRARIES)
      list(APPEND queue ${linked} ${passed_on})
      get_target_property(imported ${item} IMPORTED)
      get_target_property(type ${item} TYPE)
      if(imported AND NOT type STREQUAL INTERFACE_LIBRARY)
        get_target_property(item ${item} LOCATION)
      endif()
    endif()
    cmake_path(IS_PREFIX CMAKE_SOURCE_DIR "${item}" NORMALIZE in_source)
    cmake_path(IS_PREFIX CMAKE_BINARY_DIR "${item}" NORMALIZE in_build)
    if((in_source OR in_build) AND item MATCHES "^(.*)/[^/]*\\.so[.0-9]*$")
      list(APPEND folders ${CMAKE_MATCH_1})
    endif()
  endwhile()
  set(${result} ${folders} PARENT_SCOPE)
endfunction()

# distinit_set_run_path(TARGET DESTINATION): call it after the target's install(TARGETS).
function(distinit_set_run_path target destination)
  # A wheel has install rules of its own, and nothing runs in its build tree.
  if(SKBUILD OR CMAKE_SKIP_RPATH OR CMAKE_SKIP_INSTALL_RPATH OR CMAKE_BUILD_WITH_INSTALL_RPATH)
    return()
  endif()
  distinit_in_tree_link_folders(${target} in_tree)
  get_target_property(installed ${target} INSTALL_RPATH)
  list(GET installed 0 first_installed)
  set(build_only ${CMAKE_BUILD_RPATH} $<TARGET_FILE_DIR:distinit> ${in_tree})
  list(REMOVE_DUPLICATES build_only)
  # CMake drops a repeated entry, after which the replacement below would not match.
  list(REMOVE_ITEM build_only ${installed})
  set_target_properties(${target} PROPERTIES BUILD_WITH_INSTALL_RPATH ON
                                             INSTALL_RPATH "${build_only};${installed}")

  if(NOT IS_ABSOLUTE ${destination})
    set(destination "\${CMAKE_INSTALL_PREFIX}/${destination}")
  endif()
  # Replacing the folders with nothing would leave an empty entry, so the match includes the next.
  list(JOIN build_only : build_only)
  install(CODE "file(RPATH_CHANGE FILE \"\$ENV{DESTDIR}${destination}/$<TARGET_FILE_NAME:${target}>\"
                     OLD_RPATH [[${build_only}:${first_installed}]]
                     NEW_RPATH [[${first_installed}]])")
endfunction()
