//! What all guests of a sandbox share: wasmtime's engines, the ticker and the cache.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    fs::File,
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, Read, Seek},
    os::fd::AsRawFd,
    path::PathBuf,
    ptr::NonNull,
    sync::{Arc, Mutex, OnceLock},
};

use rustix::{
    mm::{MprotectFlags, mprotect},
    process::{Resource, Rlimit, getrlimit, setrlimit},
};
use wasmtime::{CustomCodeMemory, Enabled, PoolingAllocationConfig, component::Component};
use witgate_limits::Limits;

use crate::{
    LoadError, SetupError,
    cache::Cache,
    codegen::Layout,
    store::{MAX_INSTANCES, TABLE_ELEMENT_SIZE},
    ticker::Ticker,
};

/// Calls that a pool serves at once. Any more are served on demand.
pub(crate) const POOL_SLOTS: u32 = 128;
const TABLES_PER_SLOT: u32 = 4;

/// How an instance gets its memory. The same compiled code suits them all.
#[derive(Clone, Copy)]
pub(crate) enum Allocator {
    /// From slots that are reused, which makes a fresh instance cheap.
    Pooled,
    /// From the kernel, for what the pool has no room for.
    OnDemand,
    /// As on demand, for code that runs from where it lies in the executable.
    InPlace,
    /// Both pooled and in place. It has a pool of its own, since an engine makes all its code runnable in one way.
    PooledInPlace,
}

type Engines = [OnceLock<Result<wasmtime::Engine, LoadError>>; 4];

/// How to set up a [`Sandbox`].
#[derive(Clone, Debug)]
pub struct Config {
    pub limits: Limits,
    /// Where compiled code is kept between runs. A directory that cannot be used is reported and left alone.
    pub cache_dir: Option<PathBuf>,
    /// The program and arguments of a process that runs [`compile_child`](crate::compile_child).
    pub compiler: Vec<OsString>,
}

/// Loads guests. Clones share one pool of instances and one clock thread.
#[derive(Clone)]
pub struct Sandbox(pub(crate) Arc<Runtime>);

pub(crate) struct Runtime {
    pub(crate) config: Config,
    pub(crate) layout: Layout,
    pub(crate) ticker: Ticker,
    engines: Arc<Engines>,
    cache: OnceLock<Option<Cache>>,
}

impl Sandbox {
    /// Cheap: the pool and the cache are set up when a guest first needs them.
    pub fn new(config: Config) -> Result<Self, SetupError> {
        let engines = Arc::<Engines>::default();
        let ticked = engines.clone();
        let ticker = Ticker::start(move || {
            for engine in ticked.iter().filter_map(OnceLock::get).flatten() {
                engine.increment_epoch();
            }
        })?;
        Ok(Self(Arc::new(Runtime { config, layout: Layout::detect(), ticker, engines, cache: OnceLock::new() })))
    }

    pub fn limits(&self) -> &Limits {
        &self.0.config.limits
    }

    /// The stack that a thread needs to call a guest. Guests run on the caller's stack.
    pub fn thread_stack_size(&self) -> usize {
        const HOST_FRAMES: usize = 1 << 20;
        self.limits().stack.0 + HOST_FRAMES
    }

    pub(crate) fn wasmtime_engine(&self, allocator: Allocator) -> Result<&wasmtime::Engine, LoadError> {
        self.0.engines[allocator as usize].get_or_init(|| self.new_engine(allocator)).as_ref().map_err(Clone::clone)
    }

    fn new_engine(&self, allocator: Allocator) -> Result<wasmtime::Engine, LoadError> {
        let mut config = self.0.layout.config();
        config.max_wasm_stack(self.limits().stack.0).async_stack_size(self.thread_stack_size());
        if matches!(allocator, Allocator::Pooled | Allocator::PooledInPlace) {
            allow_many_files();
            if self.0.layout == Layout::Compact {
                return Err(LoadError::host("too little address space for a pool"));
            }
            config.allocation_strategy(self.pool());
        }
        if matches!(allocator, Allocator::InPlace | Allocator::PooledInPlace) {
            config.with_custom_code_memory(Some(Arc::new(EmbeddedCode)));
        }
        wasmtime::Engine::new(&config).map_err(LoadError::host)
    }

    /// A component takes one slot whatever it declares, so that none can use up the others' slots.
    fn pool(&self) -> PoolingAllocationConfig {
        let mut pool = PoolingAllocationConfig::new();
        pool.total_component_instances(POOL_SLOTS)
            .total_memories(POOL_SLOTS)
            .max_memories_per_component(1)
            .total_tables(POOL_SLOTS * TABLES_PER_SLOT)
            .max_tables_per_component(TABLES_PER_SLOT)
            .max_tables_per_module(TABLES_PER_SLOT)
            .table_elements(self.limits().memory.0.min(1 << 30) / TABLE_ELEMENT_SIZE)
            .total_core_instances(POOL_SLOTS * MAX_INSTANCES)
            .max_core_instances_per_component(MAX_INSTANCES)
            // Clearing a few dirty pages is quicker than faulting them in again. The rest goes back to the kernel.
            .pagemap_scan(Enabled::Auto)
            .linear_memory_keep_resident(256 << 10)
            .table_keep_resident(16 << 10)
            .max_unused_warm_slots(32);
        pool
    }

    /// The compiled code of the component with this digest, from the cache or else from `compile`.
    pub(crate) fn compiled(
        &self,
        digest: &str,
        compile: impl FnOnce() -> Result<Vec<u8>, LoadError>,
    ) -> Result<Compiled, LoadError> {
        let Some(cache) = self.cache() else { return compile().map(Compiled::InMemory) };
        let mut settings = DefaultHasher::new();
        self.wasmtime_engine(Allocator::OnDemand)?.precompile_compatibility_hash().hash(&mut settings);
        let key = format!("{}-{:016x}", digest.replace(':', "-"), settings.finish());
        if let Some(file) = cache.get(&key) {
            return Ok(Compiled::Cached(file));
        }
        let code = compile()?;
        if let Err(error) = cache.put(&key, &code) {
            tracing::warn!(%error, "cannot write to the cache of compiled code");
        }
        Ok(cache.get(&key).map_or(Compiled::InMemory(code), Compiled::Cached))
    }

    fn cache(&self) -> Option<&Cache> {
        let open = || {
            let dir = self.0.config.cache_dir.as_ref()?;
            let report = |error: &_| tracing::warn!(%error, dir = %dir.display(), "compiled code will not be cached");
            Cache::open(dir, Cache::CAPACITY).inspect_err(report).ok()
        };
        self.0.cache.get_or_init(open).as_ref()
    }

    #[expect(unsafe_code, reason = "loading machine code")]
    pub(crate) fn load_compiled(&self, allocator: Allocator, code: &Compiled) -> Result<Component, LoadError> {
        let engine = self.wasmtime_engine(allocator)?;
        // SAFETY: a `Compiled` holds wasmtime's own output, and nothing writes to a file of the cache.
        let copy = |code: &[u8]| unsafe { Component::deserialize(engine, code) };
        let map = |file: &File| unsafe { Component::deserialize_file(engine, format!("/dev/fd/{}", file.as_raw_fd())) };
        let loaded = match code {
            Compiled::InMemory(code) => copy(code),
            // Mapping fails where the file system is mounted `noexec`.
            Compiled::Cached(file) => map(file).or_else(|_| copy(&read_whole(file)?)),
        };
        loaded.map_err(LoadError::host)
    }

    /// Loads the output of [`precompile`](crate::precompile). Code that starts on a page is not copied,
    /// so only the pages that run are ever read from the executable. It gets the allocator `in_place`, and other code
    /// gets `copied`.
    #[expect(unsafe_code, reason = "loading machine code")]
    pub(crate) fn load_embedded(
        &self,
        code: &'static [u8],
        in_place: Allocator,
        copied: Allocator,
    ) -> Result<Component, LoadError> {
        // Wasmtime knows code by its address, so each image can be loaded in place only once in a process.
        static CLAIMED: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());
        let address = code.as_ptr().addr();
        let can_stay = cfg!(target_os = "linux")
            && address.is_multiple_of(rustix::param::page_size())
            && CLAIMED.lock().is_ok_and(|mut claimed| claimed.insert(address));
        // SAFETY: the build embedded wasmtime's own output, which is immutable and lives for ever.
        let loaded = unsafe {
            if can_stay {
                Component::deserialize_raw(self.wasmtime_engine(in_place)?, NonNull::from(code))
            } else {
                Component::deserialize(self.wasmtime_engine(copied)?, code)
            }
        };
        loaded.map_err(LoadError::host)
    }
}

/// Machine code that wasmtime produced.
pub(crate) enum Compiled {
    InMemory(Vec<u8>),
    /// Mapped, so that only the pages that run take memory, and the kernel can take those back.
    Cached(File),
}

fn read_whole(mut file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Each loaded component holds a file descriptor for its code or initial memory, and the usual soft limit is 1,024.
fn allow_many_files() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::debug!(%error, "cannot raise the limit on open files");
    }
}

/// Makes read-only pages of the executable runnable.
struct EmbeddedCode;

impl CustomCodeMemory for EmbeddedCode {
    fn required_alignment(&self) -> usize {
        rustix::param::page_size()
    }

    #[expect(unsafe_code, reason = "changing the protection of pages")]
    fn publish_executable(&self, start: *const u8, len: usize) -> wasmtime::Result<()> {
        // SAFETY: wasmtime passes whole pages of its own code, which nothing writes to and which stay readable.
        Ok(unsafe { mprotect(start.cast_mut().cast(), len, MprotectFlags::READ | MprotectFlags::EXEC) }?)
    }

    /// The pages stay as they are, like the rest of the executable.
    fn unpublish_executable(&self, _start: *const u8, _len: usize) -> wasmtime::Result<()> {
        Ok(())
    }
}
