//! All that a guest can import: WASI 0.2, cut off from the world.
//!
//! The clock stands still, randomness is seeded, everything polled is ready at once, standard input is empty, and
//! standard output and error go to the log. There are no arguments, variables, directories or sockets. No resource has
//! any state, so all share one empty type.

use std::time::Duration;

use rand::{Rng, SeedableRng, rngs::Xoshiro256PlusPlus};
use wasmtime::{
    StoreContextMut, bail,
    component::{
        Component, ComponentNamedList, ComponentType, InstancePre, Lift, Linker, LinkerInstance, Lower, Resource,
        ResourceType, Val, types::ComponentItem,
    },
    ensure,
};
use witgate_limits::{Limit, Limits};

use crate::{
    Call, LoadError,
    error::excerpt,
    store::{Exceeded, State},
};

/// Bytes that a guest may write, or draw at random, in one call to the host.
const LARGEST_TRANSFER: u64 = 1 << 20;

/// What a guest sees of the world during one call.
#[derive(Default)]
pub(crate) struct Wasi {
    now: Duration,
    seed: u64,
    random: Option<Xoshiro256PlusPlus>,
    pub(crate) log: Vec<u8>,
    log_room: usize,
}

impl Wasi {
    pub(crate) fn new(call: &Call, limits: &Limits) -> Self {
        Self { now: call.now, seed: call.seed, log_room: call.log_room(limits), ..Self::default() }
    }

    fn random(&mut self) -> &mut impl Rng {
        self.random.get_or_insert_with(|| Xoshiro256PlusPlus::seed_from_u64(self.seed))
    }

    fn random_bytes(&mut self, len: u64) -> wasmtime::Result<Vec<u8>> {
        ensure!(len <= LARGEST_TRANSFER, "asked for more than {LARGEST_TRANSFER} random bytes at once");
        let mut bytes = vec![0; len as usize];
        self.random().fill_bytes(&mut bytes);
        Ok(bytes)
    }

    fn write(&mut self, bytes: impl IntoIterator<Item = u8>) -> wasmtime::Result<Streamed<()>> {
        let mut bytes = bytes.into_iter();
        self.log.extend(bytes.by_ref().take(self.log_room - self.log.len()));
        if bytes.next().is_some() { Err(Exceeded(Limit::Log).into()) } else { Ok(Ok(())) }
    }
}

type Handle = Resource<()>;
type Streamed<T> = Result<T, StreamError>;

#[derive(ComponentType, Lower)]
#[component(variant)]
enum StreamError {
    #[component(name = "last-operation-failed")]
    #[expect(dead_code, reason = "part of the type, though no operation here fails")]
    LastOperationFailed(Handle),
    #[component(name = "closed")]
    Closed,
}

#[derive(ComponentType, Lower)]
#[component(record)]
struct Datetime {
    seconds: u64,
    nanoseconds: u32,
}

impl From<Duration> for Datetime {
    fn from(time: Duration) -> Self {
        Self { seconds: time.as_secs(), nanoseconds: time.subsec_nanos() }
    }
}

/// Resolves a component's imports, or names the first that guests do not have.
pub(crate) fn link(component: &Component) -> Result<InstancePre<State>, LoadError> {
    let engine = component.engine();
    let mut linker = Linker::new(engine);
    for (import, item) in component.component_type().imports(engine) {
        let instance = match item.ty {
            ComponentItem::Type(_) => continue,
            ComponentItem::ComponentInstance(instance) => instance,
            _ => return Err(LoadError::UnknownImport(excerpt(import))),
        };
        let interface = import.strip_prefix("wasi:").and_then(|name| name.split_once("@0.2."));
        let mut linked = linker.instance(import).map_err(LoadError::invalid)?;
        for (name, item) in instance.exports(engine) {
            let defined = match (item.ty, interface) {
                (ComponentItem::Type(_), _) => continue,
                (ComponentItem::Resource(_), Some(_)) => {
                    Some(linked.resource(name, ResourceType::host::<()>(), |_, _| Ok(())))
                }
                (ComponentItem::ComponentFunc(_), Some((interface, _))) => Import(&mut linked, name).define(interface),
                _ => None,
            };
            let unknown = || LoadError::UnknownImport(excerpt(&format!("{import}#{name}")));
            defined.ok_or_else(unknown)?.map_err(LoadError::invalid)?;
        }
    }
    linker.instantiate_pre(component).map_err(LoadError::invalid)
}

/// One imported function, by name.
struct Import<'a, 'linker>(&'a mut LinkerInstance<'linker, State>, &'a str);

/// `None` when there is no such function.
type Defined = Option<wasmtime::Result<()>>;

impl Import<'_, '_> {
    fn define(self, interface: &str) -> Defined {
        let handle = || Handle::new_own(0);
        match (interface, self.1) {
            ("io/streams", _) => self.define_stream(),
            ("io/error", "[method]error.to-debug-string") => self.returns(|_, (_,): (Handle,)| Ok(String::new())),
            ("io/poll", "[method]pollable.ready") => self.returns(|_, (_,): (Handle,)| Ok(true)),
            ("io/poll", "[method]pollable.block") => Some(self.0.func_wrap(self.1, |_, _: (Handle,)| Ok(()))),
            ("io/poll", "poll") => {
                self.returns(|_, (all,): (Vec<Handle>,)| Ok((0..).take(all.len()).collect::<Vec<u32>>()))
            }

            ("clocks/wall-clock", "now") => self.returns(|wasi, ()| Ok(Datetime::from(wasi.now))),
            ("clocks/wall-clock", "resolution") => self.returns(|_, ()| Ok(Datetime::from(Duration::from_nanos(1)))),
            ("clocks/monotonic-clock", "now") => self.returns(|wasi, ()| Ok(wasi.now.as_nanos() as u64)),
            ("clocks/monotonic-clock", "resolution") => self.returns(|_, ()| Ok(1_u64)),
            ("clocks/monotonic-clock", "subscribe-instant" | "subscribe-duration") => {
                self.returns(move |_, (_,): (u64,)| Ok(handle()))
            }

            ("random/random", "get-random-bytes") | ("random/insecure", "get-insecure-random-bytes") => {
                self.returns(|wasi, (len,)| wasi.random_bytes(len))
            }
            ("random/random", "get-random-u64") | ("random/insecure", "get-insecure-random-u64") => {
                self.returns(|wasi, ()| Ok(wasi.random().next_u64()))
            }
            ("random/insecure-seed", "insecure-seed") => {
                self.returns(|wasi, ()| Ok((wasi.random().next_u64(), wasi.random().next_u64())))
            }

            ("cli/exit", "exit" | "exit-with-code") => self.traps("the guest exited instead of returning"),
            ("cli/stdin", "get-stdin")
            | ("cli/stdout", "get-stdout")
            | ("cli/stderr", "get-stderr")
            | ("sockets/instance-network", "instance-network") => self.returns(move |_, ()| Ok(handle())),
            ("cli/environment", "get-environment" | "get-arguments") | ("filesystem/preopens", "get-directories") => {
                self.constant(Val::List(Vec::new()))
            }
            ("cli/environment", "initial-cwd")
            | ("cli/terminal-stdin", "get-terminal-stdin")
            | ("cli/terminal-stdout", "get-terminal-stdout")
            | ("cli/terminal-stderr", "get-terminal-stderr") => self.constant(Val::Option(None)),
            ("sockets/tcp-create-socket", "create-tcp-socket")
            | ("sockets/udp-create-socket", "create-udp-socket")
            | ("sockets/ip-name-lookup", "resolve-addresses") => {
                self.constant(Val::Result(Err(Some(Box::new(Val::Enum("access-denied".into()))))))
            }

            // Each of these takes a file or a socket, and nothing above hands one out.
            ("filesystem/types" | "sockets/network" | "sockets/tcp" | "sockets/udp" | "sockets/ip-name-lookup", _) => {
                self.traps("guests have no files or network")
            }
            _ => None,
        }
    }

    fn define_stream(self) -> Defined {
        match self.1.strip_prefix("[method]")?.split_once('.')? {
            ("input-stream" | "output-stream", "subscribe") => self.returns(|_, _: (Handle,)| Ok(Handle::new_own(0))),
            ("input-stream", "read" | "blocking-read") => {
                self.returns(|_, _: (Handle, u64)| Ok(Streamed::<Vec<u8>>::Err(StreamError::Closed)))
            }
            ("input-stream", "skip" | "blocking-skip") => {
                self.returns(|_, _: (Handle, u64)| Ok(Streamed::<u64>::Err(StreamError::Closed)))
            }
            ("output-stream", "splice" | "blocking-splice") => {
                self.returns(|_, _: (Handle, Handle, u64)| Ok(Streamed::<u64>::Err(StreamError::Closed)))
            }
            ("output-stream", "check-write") => self.returns(|_, _: (Handle,)| Ok(Streamed::Ok(LARGEST_TRANSFER))),
            ("output-stream", "flush" | "blocking-flush") => self.returns(|_, _: (Handle,)| Ok(Streamed::Ok(()))),
            ("output-stream", "write" | "blocking-write-and-flush") => {
                self.returns(|wasi, (_, bytes): (Handle, Vec<u8>)| wasi.write(bytes))
            }
            ("output-stream", "write-zeroes" | "blocking-write-zeroes-and-flush") => {
                self.returns(|wasi, (_, len): (Handle, u64)| wasi.write((0..len).map(|_| 0)))
            }
            _ => None,
        }
    }

    fn returns<Params, Value>(
        self,
        function: impl Fn(&mut Wasi, Params) -> wasmtime::Result<Value> + Send + Sync + 'static,
    ) -> Defined
    where
        Params: ComponentNamedList + Lift + 'static,
        Value: Lower + 'static,
    {
        let call =
            move |mut store: StoreContextMut<State>, params| Ok((function(&mut store.data_mut().wasi, params)?,));
        Some(self.0.func_wrap(self.1, call))
    }

    /// Wasmtime checks the value against the type that the guest declared, when it is returned.
    fn constant(self, value: Val) -> Defined {
        Some(self.0.func_new(self.1, move |mut store, _, arguments, results| {
            for argument in arguments {
                if let Val::Resource(borrowed) = argument {
                    borrowed.resource_drop(&mut store)?;
                }
            }
            results.fill(value.clone());
            Ok(())
        }))
    }

    fn traps(self, reason: &'static str) -> Defined {
        Some(self.0.func_new(self.1, move |_, _, _, _| bail!(reason)))
    }
}
