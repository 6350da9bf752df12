//! Finds what witgate needs in a file that `witgate build` made.
//!
//! Such a package is a composition that any runtime can run whole. Its custom section [`SECTION`] names the nested
//! component that is the guest, or holds the source. witgate takes only that, and runs nothing else of the file. The
//! section's writer is not trusted: what it names is checked and limited like any other guest or source.
//!
//! A cluster stores a source's package [`without_engine`], as a component that holds only that section.
//!
//! Users store packages, so this format never changes. Another would get another section, and an older witgate would
//! then run the whole file.

use serde::{Deserialize, Serialize};
use wasmparser::{BinaryReader, Parser};
use witgate_limits::{Limit, Limits};

use crate::{Description, File, GuestKind, LoadError, digest, error::excerpt};

/// The name of the custom section, which holds [`Contents`] as JSON.
pub const SECTION: &str = "witgate-package-v1";

const HEADER_SIZE: usize = 8;
const CUSTOM_SECTION: u8 = 0;
const COMPONENT_SECTION: u8 = 4;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Contents {
    /// The position of the guest among the [`nested_components`].
    Guest(usize),
    Source(PackagedSource),
}

/// Text for one of the engines, with what a compiled guest would say about itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PackagedSource {
    pub world: GuestKind,
    /// The engine's name.
    pub language: String,
    /// The entry file, then its libraries.
    pub files: Vec<File>,
    pub description: Description,
}

impl PackagedSource {
    /// The size of its files' text, in bytes.
    pub fn size(&self) -> usize {
        self.files.iter().map(|file| file.text.len()).sum()
    }

    /// An engine keeps the names too, so they are bounded as the text is.
    fn size_of_names(&self) -> usize {
        self.files.iter().map(|file| file.name.len() + 1).sum()
    }
}

/// What there is to run in a file.
#[derive(Debug, PartialEq, Eq)]
pub enum Unpacked<'a> {
    /// A component: the one in a package, or else the whole file.
    Guest(&'a [u8]),
    Source(PackagedSource),
}

/// Takes time in proportion to the file's number of sections, and opens no package within a package.
pub fn unpack<'a>(file: &'a [u8], limits: &Limits) -> Result<Unpacked<'a>, LoadError> {
    if file.len() > limits.module_size.0 {
        return Err(limits.breach(Limit::ModuleSize).into());
    }
    if !Parser::is_component(file) {
        return Err(if Parser::is_core_wasm(file) { LoadError::CoreModule } else { LoadError::NotWasm });
    }
    let Some(json) = sections(file, CUSTOM_SECTION).find_map(package_section) else { return Ok(Unpacked::Guest(file)) };
    // A description is bounded as `describe`'s result is, and JSON's escapes lengthen a source.
    if json.len() > limits.output.0.saturating_add(limits.source_size.0.saturating_mul(2)) {
        return Err(limits.breach(Limit::Output).into());
    }
    let damaged = |cause: &str| LoadError::Invalid(format!("its section {SECTION} {}", excerpt(cause)));
    match serde_json::from_slice(json).map_err(|error| damaged(&format!("is damaged: {error}")))? {
        Contents::Source(source) if source.size().max(source.size_of_names()) > limits.source_size.0 => {
            Err(limits.breach(Limit::SourceSize).into())
        }
        Contents::Source(source) => Ok(Unpacked::Source(source)),
        Contents::Guest(position) => {
            let guest = nested_components(file).nth(position).filter(|guest| Parser::is_component(guest));
            guest.map(Unpacked::Guest).ok_or_else(|| damaged("names a component that the file does not hold"))
        }
    }
}

/// The package of a source, reduced to the section that [`unpack`] reads. None for any other file.
///
/// The result is a file like any other, and is known by its own digest. No digest ever stands for bytes that are absent.
pub fn without_engine(file: &[u8]) -> Option<Vec<u8>> {
    let is_package = |section: &Section| section.id == CUSTOM_SECTION && package_section(section.contents).is_some();
    let section = all_sections(file).find(is_package).filter(|_| Parser::is_component(file))?;
    // Nothing is parsed here, since the file has met no limit yet.
    let is_source = package_section(section.contents)?.starts_with(br#"{"source":"#);
    is_source.then(|| [&file[..HEADER_SIZE], section.whole].concat())
}

/// The digest of the revision that a file becomes in a cluster.
pub fn stored_digest(file: &[u8]) -> String {
    digest(without_engine(file).as_deref().unwrap_or(file))
}

/// The components that a component defines at its top level.
pub fn nested_components(file: &[u8]) -> impl Iterator<Item = &[u8]> {
    sections(file, COMPONENT_SECTION)
}

/// The contents of the top-level sections of one kind.
fn sections(file: &[u8], wanted: u8) -> impl Iterator<Item = &[u8]> {
    all_sections(file).filter(move |section| section.id == wanted).map(|section| section.contents)
}

struct Section<'a> {
    id: u8,
    contents: &'a [u8],
    /// With its ID and its length.
    whole: &'a [u8],
}

/// The top-level sections, up to the first that is cut short.
fn all_sections(file: &[u8]) -> impl Iterator<Item = Section<'_>> {
    let mut reader = BinaryReader::new(file.get(HEADER_SIZE..).unwrap_or_default(), HEADER_SIZE);
    std::iter::from_fn(move || {
        let start = reader.original_position();
        let (id, size) = (reader.read_u8().ok()?, reader.read_var_u32().ok()?);
        let contents = reader.read_bytes(size as usize).ok()?;
        Some(Section { id, contents, whole: &file[start..reader.original_position()] })
    })
}

/// A custom section starts with the length of its name.
fn package_section(custom: &[u8]) -> Option<&[u8]> {
    custom.strip_prefix(&[SECTION.len() as u8])?.strip_prefix(SECTION.as_bytes())
}
