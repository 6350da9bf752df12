//! The policies and templates that ship in the binary. Once loaded, they are components like any other.

use miniz_oxide::{deflate::compress_to_vec, inflate::decompress_to_vec};

use crate::{Component, Effort, LoadError, Sandbox, runtime::Allocator};

/// A module of the library as the build embeds it.
pub struct LibraryImage {
    /// Its directory under `policies/`.
    pub name: &'static str,
    /// The [`digest`](crate::digest) of its component.
    pub digest: &'static str,
    /// The size of its component, in bytes.
    pub size: usize,
    /// The output of [`Self::compress`]. It is read only on a machine that `precompiled` does not suit.
    pub compressed: &'static [u8],
    /// The output of [`precompile`](crate::precompile), or nothing. It is run unchecked.
    pub precompiled: &'static [u8],
}

impl LibraryImage {
    pub fn compress(component: &[u8]) -> Vec<u8> {
        compress_to_vec(component, 9)
    }
}

impl Sandbox {
    /// Only the first load of an image in a process runs it where it lies, so keep the result.
    pub fn library_module(&self, image: &LibraryImage) -> Result<Component, LoadError> {
        match self.load_embedded(image.precompiled, Allocator::PooledInPlace, Allocator::Pooled) {
            Ok(code) => Component::of_library(self, &code, image),
            Err(error) => {
                tracing::info!(module = image.name, %error, "the precompiled module does not suit this machine");
                let component = decompress_to_vec(image.compressed).map_err(LoadError::host)?;
                self.load_hashed(&component, image.digest.to_owned(), Effort::Full)
            }
        }
    }
}
