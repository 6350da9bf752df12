//! Instances of components, and the wires between them. An import that is left open becomes one of the whole.

use wac_graph::{CompositionGraph, EncodeOptions, NodeId, PackageId, types::Package};

use super::{Error, text};

#[derive(Default)]
pub(crate) struct Graph(CompositionGraph);

#[derive(Clone, Copy)]
pub(crate) struct Instance {
    package: PackageId,
    node: NodeId,
}

/// One of an instance's imports or exports.
type Port<'a> = (Instance, &'a str);

impl Graph {
    pub(crate) fn add(&mut self, name: &str, component: &[u8]) -> Result<Instance, Error> {
        let package = Package::from_bytes(name, None, component, self.0.types_mut()).map_err(Error::of)?;
        let package = self.0.register_package(package).map_err(Error::of)?;
        Ok(Instance { package, node: self.0.instantiate(package) })
    }

    pub(crate) fn imports(&self, instance: Instance) -> Vec<String> {
        self.0.types()[self.0[instance.package].ty()].imports.keys().cloned().collect()
    }

    pub(crate) fn connect(&mut self, export: Port, (to, import): Port) -> Result<(), Error> {
        let export = self.alias(export)?;
        self.0.set_instantiation_argument(to.node, import, export).map_err(Error::of)
    }

    /// Makes an imported `func() -> string` return `value`.
    pub(crate) fn supply(&mut self, value: &str, import: Port) -> Result<(), Error> {
        let constant = self.add(import.1, &text::component(value)?)?;
        self.connect((constant, text::EXPORT), import)
    }

    /// Makes it an export of the whole.
    pub(crate) fn export(&mut self, export: Port) -> Result<(), Error> {
        let node = self.alias(export)?;
        self.0.export(node, export.1).map_err(Error::of)
    }

    pub(crate) fn encode(&self) -> Result<Vec<u8>, Error> {
        self.0.encode(EncodeOptions::default()).map_err(Error::of)
    }

    fn alias(&mut self, (from, export): Port) -> Result<NodeId, Error> {
        self.0.alias_instance_export(from.node, export).map_err(Error::of)
    }
}
