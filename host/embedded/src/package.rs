//! Composes a guest or a source into one component, which witgate loads and `wasmtime run` runs.
//!
//! ```text
//! shim ─► guest ───────────────┐
//!                              ├─► runner ─► wasi:cli/run
//! engine, source ─► adapter ───┴───────────► describe, review or render, and perhaps claims
//! ```
//!
//! The parts are under `engines/command`. The guest's bytes are nested unchanged, and the same input always gives the
//! same package. [`witgate_sandbox::package`] is the reader, and defines the section that tells witgate what to take.

use wac_graph::{CompositionGraph, EncodeOptions, NodeId, PackageId, types::Package};
use wasm_encoder::{
    CanonicalOption, CodeSection, ComponentBuilder, ComponentExportKind, ComponentSection, ComponentValType, ConstExpr,
    CustomSection, DataSection, ExportKind, ExportSection, Function, FunctionSection, MemorySection, MemoryType,
    Module, PrimitiveValType, TypeSection, ValType,
};
use witgate_sandbox::{
    GuestKind,
    package::{Contents, PackagedSource, SECTION, nested_components},
};

const RUNNER: &[u8] = include_bytes!(concat!(env!("BUILT_PARTS"), "/runner.wasm"));
const ADAPTER: &[u8] = include_bytes!(concat!(env!("BUILT_PARTS"), "/adapter.wasm"));
const SHIM: &[u8] = include_bytes!(concat!(env!("BUILT_PARTS"), "/shim.wasm"));

/// The interfaces that a guest takes from the shim, with their names there.
const CONFINED: [(&str, &str); 2] = [
    ("wasi:cli/stdout@0.2.", "witgate:packaging/guest-stdout"),
    ("wasi:cli/exit@0.2.", "witgate:packaging/guest-exit"),
];

/// The one function of a [`text_component`].
const TEXT_EXPORT: &str = "text";
/// That function returns address 0, where the string's address and length are. The string follows them.
const TEXT_ADDRESS: u32 = 8;
const PAGE_SIZE: u64 = 64 << 10;

#[derive(Debug, thiserror::Error)]
#[error("cannot compose the component: {0}")]
pub struct Error(String);

impl Error {
    /// With all its causes.
    fn of(error: impl Into<Box<dyn std::error::Error>>) -> Self {
        let error = error.into();
        let causes = std::iter::successors(Some(&*error), |error| error.source());
        Self(causes.map(ToString::to_string).collect::<Vec<_>>().join(": "))
    }
}

/// Packages a component that the sandbox has accepted as a guest of this `kind`, and that perhaps `claims` keys.
pub fn of_guest(component: &[u8], kind: GuestKind, claims: bool) -> Result<Vec<u8>, Error> {
    let mut graph = Graph::default();
    let (shim, guest) = (graph.add("shim", SHIM)?, graph.add("guest", component)?);
    let imports: Vec<_> = graph.0.types()[graph.0[guest.package].ty()].imports.keys().cloned().collect();
    for import in imports {
        if let Some((_, export)) = CONFINED.iter().find(|(interface, _)| import.starts_with(interface)) {
            graph.connect((shim, export), (guest, &import))?;
        }
    }
    let composed = with_runner(graph, kind, claims, guest, shim, shim)?;
    let position = nested_components(&composed).position(|nested| nested == component);
    seal(composed, &Contents::Guest(position.ok_or_else(|| Error::of("the guest was not nested unchanged"))?))
}

/// Packages a source with the component of its engine. The source is not read, so it may yet be refused, and the
/// caller says whether it `claims` keys.
pub fn of_source(source: PackagedSource, engine: &[u8], claims: bool) -> Result<Vec<u8>, Error> {
    let mut graph = Graph::default();
    let (engine, adapter) = (graph.add("engine", engine)?, graph.add("adapter", ADAPTER)?);
    graph.supply(&serde_json::to_string(&source).map_err(Error::of)?, (adapter, "packaged-source"))?;
    let wires = [
        ("load", "load"),
        ("set-input", "set-input"),
        ("review", "engine-review"),
        ("mutate", "engine-mutate"),
        ("render", "engine-render"),
        ("claims", "engine-claims"),
    ];
    for (export, import) in wires {
        graph.connect((engine, export), (adapter, import))?;
    }
    seal(with_runner(graph, source.world, claims, adapter, adapter, engine)?, &Contents::Source(source))
}

/// What [`witgate_sandbox::package::without_engine`] leaves of [`of_source`].
pub fn of_source_alone(source: PackagedSource) -> Result<Vec<u8>, Error> {
    seal(ComponentBuilder::default().finish(), &Contents::Source(source))
}

/// `others` has the functions that `guest` lacks, and `inventory` keeps `data.inventory`.
fn with_runner(
    mut graph: Graph,
    kind: GuestKind,
    claims: bool,
    guest: Instance,
    others: Instance,
    inventory: Instance,
) -> Result<Vec<u8>, Error> {
    let runner = graph.add("runner", RUNNER)?;
    let world = if claims { "claiming-policy".to_owned() } else { kind.to_string() };
    graph.supply(&world, (runner, "guest-world"))?;
    let (entry, unused) = if kind == GuestKind::Policy { ("review", "render") } else { ("render", "review") };
    let mut of_guest = vec![(guest, "describe"), (guest, entry)];
    let mut rest =
        vec![(others, unused), (others, "set-stage"), (others, "reads-inventory"), (inventory, "update-inventory")];
    if claims {
        of_guest.push((guest, "claims"));
    } else {
        rest.push((others, "claims"));
    }
    for (from, name) in of_guest.iter().copied().chain(rest) {
        graph.connect((from, name), (runner, name))?;
    }
    for (from, name) in of_guest.into_iter().chain([(runner, "wasi:cli/run@0.2.0")]) {
        let node = graph.alias((from, name))?;
        graph.0.export(node, name).map_err(Error::of)?;
    }
    graph.0.encode(EncodeOptions::default()).map_err(Error::of)
}

fn seal(mut composed: Vec<u8>, contents: &Contents) -> Result<Vec<u8>, Error> {
    let data = serde_json::to_vec(contents).map_err(Error::of)?;
    CustomSection { name: SECTION.into(), data: data.into() }.append_to_component(&mut composed);
    Ok(composed)
}

/// Instances of components, and the wires between them. An import that is left open becomes one of the whole.
#[derive(Default)]
struct Graph(CompositionGraph);

#[derive(Clone, Copy)]
struct Instance {
    package: PackageId,
    node: NodeId,
}

/// One of an instance's imports or exports.
type Port<'a> = (Instance, &'a str);

impl Graph {
    fn add(&mut self, name: &str, component: &[u8]) -> Result<Instance, Error> {
        let package = Package::from_bytes(name, None, component, self.0.types_mut()).map_err(Error::of)?;
        let package = self.0.register_package(package).map_err(Error::of)?;
        Ok(Instance { package, node: self.0.instantiate(package) })
    }

    fn connect(&mut self, export: Port, (to, import): Port) -> Result<(), Error> {
        let export = self.alias(export)?;
        self.0.set_instantiation_argument(to.node, import, export).map_err(Error::of)
    }

    /// Makes an imported `func() -> string` return `value`.
    fn supply(&mut self, value: &str, import: Port) -> Result<(), Error> {
        let constant = self.add(import.1, &text_component(value)?)?;
        self.connect((constant, TEXT_EXPORT), import)
    }

    fn alias(&mut self, (from, export): Port) -> Result<NodeId, Error> {
        self.0.alias_instance_export(from.node, export).map_err(Error::of)
    }
}

/// A component whose one function returns a constant string.
fn text_component(text: &str) -> Result<Vec<u8>, Error> {
    let length = u32::try_from(text.len()).map_err(Error::of)?;
    let memory = [&TEXT_ADDRESS.to_le_bytes()[..], &length.to_le_bytes(), text.as_bytes()].concat();

    let mut builder = ComponentBuilder::default();
    let module = builder.core_module(None, &text_module(memory));
    let instance = builder.core_instantiate(None, module, []);
    let memory = builder.core_alias_export(None, instance, "memory", ExportKind::Memory);
    let function = builder.core_alias_export(None, instance, TEXT_EXPORT, ExportKind::Func);
    let (signature, mut encoder) = builder.type_function(None);
    encoder.params::<_, ComponentValType>([]).result(Some(PrimitiveValType::String.into()));
    let lifted = builder.lift_func(None, function, signature, [CanonicalOption::Memory(memory)]);
    builder.export(TEXT_EXPORT, ComponentExportKind::Func, lifted, None);
    Ok(builder.finish())
}

fn text_module(memory: Vec<u8>) -> Module {
    let mut types = TypeSection::new();
    types.ty().function([], [ValType::I32]);
    let mut body = Function::new([]);
    body.instructions().i32_const(0).end();
    let minimum = (memory.len() as u64).div_ceil(PAGE_SIZE);
    let pages = MemoryType { minimum, maximum: None, memory64: false, shared: false, page_size_log2: None };

    let mut module = Module::new();
    module
        .section(&types)
        .section(FunctionSection::new().function(0))
        .section(MemorySection::new().memory(pages))
        .section(ExportSection::new().export("memory", ExportKind::Memory, 0).export(TEXT_EXPORT, ExportKind::Func, 0))
        .section(CodeSection::new().function(&body))
        .section(DataSection::new().active(0, &ConstExpr::i32_const(0), memory));
    module
}
