//! Composes a guest or a source into one component, which witgate loads and `wasmtime run` runs.
//!
//! ```text
//! shim ─► guest ───────────────┐
//!                              ├─► runner ─► wasi:cli/run
//! engine, source ─► adapter ───┴───────────► describe, and review or render
//! ```
//!
//! The parts are under `engines/command`. The guest's bytes are nested unchanged, and the same input always gives the
//! same package. [`witgate_sandbox::package`] is the reader, and defines the section that tells witgate what to take.

mod graph;
mod text;

use graph::{Graph, Instance};
use wasm_encoder::{ComponentSection, CustomSection};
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

/// Packages a component that the sandbox has accepted as a guest of this `kind`.
pub fn of_guest(component: &[u8], kind: GuestKind) -> Result<Vec<u8>, Error> {
    let mut graph = Graph::default();
    let (shim, guest) = (graph.add("shim", SHIM)?, graph.add("guest", component)?);
    for import in graph.imports(guest) {
        if let Some((_, export)) = CONFINED.iter().find(|(interface, _)| import.starts_with(interface)) {
            graph.connect((shim, export), (guest, &import))?;
        }
    }
    let composed = with_runner(graph, kind, guest, shim, shim)?;
    let position = nested_components(&composed).position(|nested| nested == component);
    seal(composed, &Contents::Guest(position.ok_or_else(|| Error::of("the guest was not nested unchanged"))?))
}

/// Packages a source with the component of its engine. The source is not read, so it may yet be refused.
pub fn of_source(source: PackagedSource, engine: &[u8]) -> Result<Vec<u8>, Error> {
    let mut graph = Graph::default();
    let (engine, adapter) = (graph.add("engine", engine)?, graph.add("adapter", ADAPTER)?);
    graph.supply(&serde_json::to_string(&source).map_err(Error::of)?, (adapter, "packaged-source"))?;
    let wires =
        [("load", "load"), ("set-input", "set-input"), ("review", "engine-review"), ("render", "engine-render")];
    for (export, import) in wires {
        graph.connect((engine, export), (adapter, import))?;
    }
    seal(with_runner(graph, source.world, adapter, adapter, engine)?, &Contents::Source(source))
}

/// `others` has the functions that `guest` lacks, and `inventory` keeps `data.inventory`.
fn with_runner(
    mut graph: Graph,
    kind: GuestKind,
    guest: Instance,
    others: Instance,
    inventory: Instance,
) -> Result<Vec<u8>, Error> {
    let runner = graph.add("runner", RUNNER)?;
    graph.supply(&kind.to_string(), (runner, "guest-world"))?;
    let (entry, unused) = if kind == GuestKind::Policy { ("review", "render") } else { ("render", "review") };
    let of_guest = [(guest, "describe"), (guest, entry)];
    let rest = [(others, unused), (others, "reads-inventory"), (inventory, "update-inventory")];
    for (from, name) in of_guest.into_iter().chain(rest) {
        graph.connect((from, name), (runner, name))?;
    }
    of_guest.into_iter().chain([(runner, "wasi:cli/run@0.2.0")]).try_for_each(|export| graph.export(export))?;
    graph.encode()
}

fn seal(mut composed: Vec<u8>, contents: &Contents) -> Result<Vec<u8>, Error> {
    let data = serde_json::to_vec(contents).map_err(Error::of)?;
    CustomSection { name: SECTION.into(), data: data.into() }.append_to_component(&mut composed);
    Ok(composed)
}
