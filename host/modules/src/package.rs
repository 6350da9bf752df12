//! From a component to chunks and back.

use std::{collections::BTreeMap, io, sync::Arc};

use k8s_openapi::ByteString;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use witgate_api::{
    GROUP,
    resources::{Compression, ModuleRevision},
};
use witgate_limits::{Limit, Limits};
use witgate_sandbox::{digest, package::without_engine};

use crate::ModuleError;

/// Small enough for a client-side `kubectl apply`, which copies the object into an annotation. Readers take any size.
const CHUNK_BYTES: usize = 176 << 10;
/// Beyond this, a large component takes many seconds to compress for a few percent.
const ZSTD_LEVEL: i32 = 9;

/// A component in the form in which it is stored.
#[derive(Clone, Debug)]
pub struct Package {
    pub(crate) revision: ModuleRevision,
    pub(crate) compressed: Vec<u8>,
}

/// Where the objects of a module go.
#[derive(Clone, Copy, Debug)]
pub enum Scope<'a> {
    Cluster,
    /// Without a namespace, whoever applies the objects chooses one.
    Namespace(Option<&'a str>),
}

impl Package {
    /// Of a source's package, only the source is kept, since no controller runs the rest.
    pub fn new(component: &[u8]) -> io::Result<Self> {
        Self::whole(without_engine(component).as_deref().unwrap_or(component))
    }

    /// Keeps every byte.
    pub fn whole(component: &[u8]) -> io::Result<Self> {
        let mut compressed = zstd::bulk::compress(component, ZSTD_LEVEL)?;
        compressed.shrink_to_fit();
        let revision = ModuleRevision {
            digest: digest(component),
            size: i64::try_from(component.len()).map_err(io::Error::other)?,
            compression: Compression::Zstd,
            chunks: compressed.chunks(CHUNK_BYTES).map(chunk_name).collect(),
        };
        Ok(Self { revision, compressed })
    }

    pub fn revision(&self) -> &ModuleRevision {
        &self.revision
    }

    /// The component, verified. The work is done outside the async runtime.
    pub(crate) async fn component(self: Arc<Self>, limits: &Limits) -> Result<Vec<u8>, ModuleError> {
        let limits = limits.clone();
        let unpacked = tokio::task::spawn_blocking(move || unpack(&self.revision, &self.compressed, &limits)).await;
        unpacked.map_err(|error| ModuleError::Unavailable(error.to_string()))?
    }

    /// Each chunk's name and bytes.
    pub fn chunks(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.revision.chunks.iter().map(String::as_str).zip(self.compressed.chunks(CHUNK_BYTES))
    }

    /// The objects to apply: the chunks, and then the module `name`. Equal components give equal objects.
    pub fn manifests(&self, name: &str, scope: Scope) -> Vec<Value> {
        let object = |kind: &str, name: &str, spec: Value| {
            let (kind, metadata) = match scope {
                Scope::Cluster => (format!("Cluster{kind}"), json!({"name": name})),
                Scope::Namespace(None) => (kind.to_owned(), json!({"name": name})),
                Scope::Namespace(Some(namespace)) => (kind.to_owned(), json!({"name": name, "namespace": namespace})),
            };
            json!({"apiVersion": format!("{GROUP}/v1alpha1"), "kind": kind, "metadata": metadata, "spec": spec})
        };
        let chunk = |(name, data): (&str, &[u8])| {
            let mut chunk = object("WasmModuleChunk", name, json!({"data": ByteString(data.to_vec())}));
            // A tool that pruned the chunks of the last good revision would take it out of force at the next restart.
            // The controller deletes them once nothing needs them.
            chunk["metadata"]["annotations"] = json!({
                "argocd.argoproj.io/compare-options": "IgnoreExtraneous",
                "argocd.argoproj.io/sync-options": "Prune=false",
                "helm.sh/resource-policy": "keep",
                "kustomize.toolkit.fluxcd.io/prune": "disabled",
            });
            chunk
        };
        let chunks: BTreeMap<_, _> = self.chunks().collect();
        let module = object("WasmModule", name, json!({"revisions": [self.revision()]}));
        chunks.into_iter().map(chunk).chain([module]).collect()
    }
}

/// The only name under which these bytes may be stored. It holds their length, so that usage can be added up from
/// names alone.
pub fn chunk_name(data: &[u8]) -> String {
    format!("sha256-{}-{}", hex::encode(Sha256::digest(data)), data.len())
}

/// The length that a chunk's name states, or zero for any other name.
pub fn chunk_size(name: &str) -> usize {
    name.rsplit_once('-').and_then(|(_, size)| size.parse::<u32>().ok()).map_or(0, |size| size as usize)
}

pub(crate) fn stored_size(revision: &ModuleRevision) -> usize {
    revision.chunks.iter().map(|name| chunk_size(name)).sum()
}

/// The component's size, once it is known that fetching and unpacking the revision stay within the limit.
pub fn checked_size(revision: &ModuleRevision, limits: &Limits) -> Result<usize, ModuleError> {
    let size = usize::try_from(revision.size).ok().filter(|size| *size <= limits.module_size.0);
    let size = size.ok_or_else(|| ModuleError::TooLarge(limits.breach(Limit::ModuleSize)))?;
    if stored_size(revision) > zstd::zstd_safe::compress_bound(size) {
        return Err(ModuleError::Damaged(format!("its chunks are too large for a component of {size} bytes")));
    }
    Ok(size)
}

/// The component from its joined chunks.
pub fn unpack(revision: &ModuleRevision, compressed: &[u8], limits: &Limits) -> Result<Vec<u8>, ModuleError> {
    let size = checked_size(revision, limits)?;
    let unpacked = match revision.compression {
        // In one step into a buffer of fixed size, so that the data chooses neither a window nor a length.
        Compression::Zstd => zstd::bulk::decompress(compressed, size),
    };
    let component = unpacked
        .map_err(|error| ModuleError::Damaged(format!("its chunks do not decompress to {size} bytes ({error})")))?;
    if component.len() != size || digest(&component) != revision.digest {
        return Err(ModuleError::Damaged(format!("its bytes are not the {size} of {}", revision.digest)));
    }
    Ok(component)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Bytes that do not compress.
    fn noise(blocks: u32) -> Vec<u8> {
        (0..blocks).flat_map(|block| Sha256::digest(block.to_le_bytes())).collect()
    }

    fn refusal(revision: &ModuleRevision, compressed: &[u8]) -> String {
        unpack(revision, compressed, &Limits::default()).unwrap_err().to_string()
    }

    #[test]
    fn a_component_of_several_chunks_comes_back_whole() {
        let component = noise(15_000);
        let package = Package::new(&component).unwrap();
        assert_eq!(package.chunks().count(), 3);
        assert!(package.chunks().all(|(name, data)| chunk_size(name) == data.len()));
        let joined: Vec<u8> = package.chunks().flat_map(|(_, data)| data).copied().collect();
        assert_eq!(unpack(package.revision(), &joined, &Limits::default()).unwrap(), component);
    }

    #[test]
    fn the_stored_names_never_change() {
        assert_eq!(chunk_name(b"abc"), "sha256-ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad-3");
        assert_eq!(digest(b"abc"), "sha256:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
    }

    #[test]
    fn decompression_stops_at_the_stated_size() {
        let bomb = Package::new(&vec![0; 32 << 20]).unwrap();
        let understated = ModuleRevision { size: 100_000, ..bomb.revision.clone() };
        assert!(refusal(&understated, &bomb.compressed).contains("do not decompress to 100000 bytes"));
        for size in [-1, (64 << 20) + 1, i64::MAX] {
            let stated = ModuleRevision { size, ..bomb.revision.clone() };
            assert!(refusal(&stated, &bomb.compressed).contains("module-size limit"));
        }
    }

    #[test]
    fn other_bytes_than_the_digest_names_are_refused() {
        let (package, other) = (Package::new(b"one").unwrap(), Package::new(b"two").unwrap());
        assert!(refusal(&package.revision, &other.compressed).contains("are not the 3 of sha256:"));
        assert!(refusal(&package.revision, b"not zstd").contains("do not decompress"));
    }

    #[test]
    fn a_chunk_that_is_listed_over_and_over_is_not_fetched() {
        let revision = Package::new(&noise(100)).unwrap().revision;
        let repeated = ModuleRevision { chunks: vec![revision.chunks[0].clone(); 4096], ..revision };
        assert!(checked_size(&repeated, &Limits::default()).unwrap_err().to_string().contains("too large"));
    }
}
