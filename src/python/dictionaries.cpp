// Compares the dictionaries of a model's layers with earlier copies. A large model has ten thousand
// entries, and each step compares them several times.

#include <algorithm>

#include "python/bindings.hpp"

namespace distinit::python {
namespace {

/// Whether both have the same keys and values in the same order. It compares only identities, so it
/// runs no Python code.
bool hold_same_objects(nb::handle one, nb::handle other) {
  if (PyDict_Size(one.ptr()) != PyDict_Size(other.ptr())) return false;
  Py_ssize_t position = 0;
  Py_ssize_t other_position = 0;
  std::pair<PyObject*, PyObject*> entry;
  std::pair<PyObject*, PyObject*> other_entry;
  while (PyDict_Next(one.ptr(), &position, &entry.first, &entry.second) != 0) {
    PyDict_Next(other.ptr(), &other_position, &other_entry.first, &other_entry.second);
    if (entry != other_entry) return false;
  }
  return true;
}

/// Returns the owner's mapping of that name as a plain dictionary. TorchScript has only wrappers.
nb::object dictionary_of(nb::handle owner, const nb::str& name) {
  nb::object mapping = nb::getattr(owner, name);
  if (PyDict_CheckExact(mapping.ptr())) return mapping;
  return nb::dict().type()(mapping.attr("items")());
}

nb::list copy_dictionaries(const nb::list& owners, const nb::str& name) {
  nb::list copies;
  for (const nb::handle owner : owners) {
    const auto copy = nb::steal(PyDict_Copy(dictionary_of(owner, name).ptr()));
    if (!copy) throw nb::python_error();
    copies.append(copy);
  }
  return copies;
}

/// Returns the positions of the owners whose mapping differs from its copy.
std::vector<std::size_t> changed_dictionaries(const nb::list& owners, const nb::str& name,
                                              const nb::list& copies) {
  std::vector<std::size_t> changed;
  for (std::size_t position = 0; position < std::min(owners.size(), copies.size()); ++position) {
    if (!hold_same_objects(dictionary_of(owners[position], name),
                           nb::cast<nb::dict>(copies[position])))
      changed.push_back(position);
  }
  return changed;
}

nb::set types_of_values(const nb::list& dictionaries) {
  // A model's attributes have only a few types, so a linear search is quickest.
  std::vector<const PyTypeObject*> types;
  for (const nb::handle dictionary : dictionaries) {
    for (const auto [key, value] : nb::cast<nb::dict>(dictionary)) {
      if (std::ranges::find(types, Py_TYPE(value.ptr())) == types.end())
        types.push_back(Py_TYPE(value.ptr()));
    }
  }
  nb::set result;
  for (const PyTypeObject* const type : types) result.add(nb::handle(type));
  return result;
}

}  // namespace

void bind_dictionaries(nb::module_& module) {
  module.def("copy_dictionaries", copy_dictionaries);
  module.def("changed_dictionaries", changed_dictionaries);
  module.def("types_of_values", types_of_values);
}

}  // namespace distinit::python
