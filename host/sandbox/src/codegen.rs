//! The settings that compiled code depends on. Whatever compiles and whatever runs must agree on them.

use std::{ptr, sync::LazyLock};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use serde::{Deserialize, Serialize};
use wasmtime::Config;

use crate::LoadError;

/// How guests' memories are laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Layout {
    /// Each memory reserves 4 GiB of addresses, which makes bounds checks free.
    Roomy,
    /// Each reserves little more than it uses, and code checks its bounds.
    Compact,
}

impl Layout {
    /// Roomy, unless `ulimit -v` or the processor leaves too few addresses for the pool and the warm engines.
    pub(crate) fn detect() -> Self {
        static DETECTED: LazyLock<Layout> =
            LazyLock::new(|| if can_reserve(2 << 40) { Layout::Roomy } else { Layout::Compact });
        *DETECTED
    }

    pub(crate) fn config(self) -> Config {
        let mut config = Config::new();
        config
            .epoch_interruption(true)
            .relaxed_simd_deterministic(true)
            .wasm_memory64(false)
            .wasm_backtrace_max_frames(None)
            .generate_address_map(false)
            .native_unwind_info(false);
        if self == Self::Compact {
            config.memory_reservation(0).memory_reservation_for_growth(16 << 20).memory_guard_size(64 << 10);
        }
        config
    }
}

#[expect(unsafe_code, reason = "the only way to learn whether addresses are available is to map them")]
fn can_reserve(bytes: u64) -> bool {
    let Ok(bytes) = usize::try_from(bytes) else { return false };
    // SAFETY: the kernel picks an unused range, which nothing refers to before it is unmapped.
    unsafe {
        mmap_anonymous(ptr::null_mut(), bytes, ProtFlags::empty(), MapFlags::PRIVATE)
            .and_then(|start| munmap(start, bytes))
            .is_ok()
    }
}

/// Compiles an [engine](crate::EngineImage) or a [module of the library](crate::LibraryImage), given Rust's target triple.
///
/// The code suits any processor of that architecture from the last decade, not just this one.
#[expect(unsafe_code, reason = "wasmtime cannot vouch for arbitrary Cranelift flags")]
pub fn precompile(component: &[u8], target: &str) -> Result<Vec<u8>, LoadError> {
    let mut config = Layout::Roomy.config();
    config.target(target).map_err(LoadError::host)?;
    if target.starts_with("x86_64") {
        // SAFETY: this only selects instructions, and loading checks that the processor has them.
        unsafe { config.cranelift_flag_enable("x86-64-v3") };
    }
    let engine = wasmtime::Engine::new(&config).map_err(LoadError::host)?;
    engine.precompile_component(component).map_err(LoadError::invalid)
}
