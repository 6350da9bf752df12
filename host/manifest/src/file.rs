//! A file's text, and the files that it may refer to.

use std::{
    fmt::{self, Display},
    io::{self, Read},
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, OnceLock, PoisonError,
        atomic::{AtomicUsize, Ordering},
    },
};

use cap_std::{ambient_authority, fs::Dir};
use serde_json::Value;
use witgate_limits::{Bytes, Limit, Limits};
use witgate_yaml::{ALIAS_FACTOR, Cause, Compact, Document, Position};

use crate::{Error, Found, Site};

/// The index of a document, and that of an item which was taken out of it.
type Address = (usize, Option<usize>);

/// A text file that has been read.
pub struct File {
    path: PathBuf,
    /// The directory that the user named on the way to this file.
    pub(crate) named: PathBuf,
    text: String,
    /// Parsed again for the first fault, so that valid files do not pay to keep positions.
    located: OnceLock<Vec<Compact>>,
    /// The one of those that was asked for last, since a large object may have many faults.
    unpacked: Mutex<Option<(Address, Arc<Document>)>>,
    line_starts: OnceLock<Vec<usize>>,
    /// Bytes of memory that its aliases took.
    copied: AtomicUsize,
}

impl File {
    /// Text that came from elsewhere. `name` stands for its path.
    pub fn from_text(name: &str, text: impl Into<String>) -> Arc<Self> {
        Arc::new(Self::new(name.into(), PathBuf::new(), text.into()))
    }

    /// Reads any text file, such as a policy's source. Its text has no byte-order mark, and its lines end in `\n`.
    pub fn open(path: &Path, limits: &Limits) -> Result<Arc<Self>, Error> {
        Found::named(path).read(limits)
    }

    fn new(path: PathBuf, named: PathBuf, text: String) -> Self {
        Self {
            path,
            named,
            text,
            located: OnceLock::new(),
            unpacked: Mutex::default(),
            line_starts: OnceLock::new(),
            copied: AtomicUsize::new(0),
        }
    }

    pub(crate) fn read(
        path: PathBuf,
        named: PathBuf,
        source: impl Read,
        size: Option<u64>,
        limits: &Limits,
    ) -> Result<Arc<Self>, Error> {
        let bytes = read_within(source, size, limits.file_size, || limits.breach(Limit::FileSize))
            .map_err(|error| Error::in_file(path.display(), error))?;
        // A byte-order mark selects UTF-16.
        let (text, encoding, malformed) = encoding_rs::UTF_8.decode(&bytes);
        let file = Self::new(path, named, if text.contains('\r') { text.replace("\r\n", "\n") } else { text.into() });
        if malformed {
            let before = file.text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
            let column = before.chars().rev().take_while(|character| *character != '\n').count() + 1;
            let cause = format!("this is not valid {}; save the file as UTF-8", encoding.name());
            return Err(file.error((before.matches('\n').count() + 1, column), cause));
        }
        Ok(Arc::new(file))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// Its one YAML or JSON document, in which a duplicate key is an error.
    pub fn only_document(self: &Arc<Self>) -> Result<(Value, Site), Error> {
        let (mut first, mut second_line) = (None, None);
        self.parse(|document| match first {
            None => first = Some(document),
            Some(_) => second_line = second_line.or(Some(document.line())),
        })?;
        let only = self.whole(first.ok_or_else(|| Error::in_file(self, "it is empty"))?)?;
        if let Some(duplicate) = only.duplicates.first() {
            return Err(self.locate(duplicate));
        }
        match second_line {
            Some(line) => Err(self.error((line, 1), "expected one document, and this is a second")),
            None => Ok((only.value, Site::of_document(self, 0))),
        }
    }

    /// Its first document, which is all that OPA takes from a data file. The last of two equal keys wins.
    pub fn first_document(&self) -> Result<Option<Value>, Error> {
        let mut first = None;
        self.parse(|document| _ = first.get_or_insert(document))?;
        first.map(|first| Ok(self.whole(first)?.value)).transpose()
    }

    /// The document as one tree.
    fn whole(&self, mut document: Document) -> Result<Document, Error> {
        document.restore_items().map_err(|error| self.locate(&error))?;
        match document.rest {
            Some(_) => Err(self.error(document.locate([""; 0]), Cause::TooLarge)),
            None => Ok(document),
        }
    }

    /// A fault at a line and column of its text. Either is 0 when unknown.
    pub fn error_in_text(&self, (line, column): Position, cause: impl Display) -> Error {
        if line == 0 { Error::in_file(self, cause) } else { self.error((line, column.max(1)), cause) }
    }

    pub(crate) fn parse(&self, mut each: impl FnMut(Document)) -> Result<(), Error> {
        let mut copied = 0;
        let parsed = witgate_yaml::parse_each(&self.text, |document| {
            copied += document.copied;
            each(document);
        });
        self.copied.store(copied, Ordering::Relaxed);
        parsed.map_err(|error| self.locate(&error))
    }

    pub(crate) fn locate(&self, error: &witgate_yaml::Error) -> Error {
        self.error((error.line, error.column), &error.cause)
    }

    /// Bytes that its aliases took beyond the allowance for its size.
    pub(crate) fn excess(&self) -> usize {
        self.copied.load(Ordering::Relaxed).saturating_sub(self.text.len().saturating_mul(ALIAS_FACTOR))
    }

    /// The document at `index`, or the item of it that `steps` lead into, with the steps that are left.
    pub(crate) fn document<'a>(&self, index: usize, steps: &'a [String]) -> Option<(Arc<Document>, &'a [String])> {
        let all = self.located.get_or_init(|| {
            let mut all = Vec::new();
            // A text with an error has no sites.
            let _ = self.parse(|document| all.push(Compact::from(document)));
            all
        });
        let whole = all.get(index)?;
        let in_list = if steps.first().is_some_and(|step| step == "items") { &steps[1..] } else { steps };
        let item = in_list.split_first().and_then(|(step, rest)| {
            let item = step.parse().ok()?;
            Some(((index, Some(item)), whole.item(item)?, rest))
        });
        let (address, compact, rest) = item.unwrap_or(((index, None), whole, steps));
        let mut last = self.unpacked.lock().unwrap_or_else(PoisonError::into_inner);
        last.take_if(|(held, _)| *held != address);
        Some((last.get_or_insert_with(|| (address, Arc::new(compact.unpacked()))).1.clone(), rest))
    }

    pub(crate) fn error(&self, position: Position, cause: impl Display) -> Error {
        Error::at(&self.to_string(), self.line(position.0), position, cause)
    }

    /// Lines count from 1. One that does not exist is empty.
    pub fn line(&self, number: usize) -> &str {
        let find = || [0].into_iter().chain(self.text.match_indices('\n').map(|(at, _)| at + 1)).collect();
        let start = self.line_starts.get_or_init(find).get(number.saturating_sub(1));
        start.and_then(|start| self.text[*start..].lines().next()).unwrap_or_default()
    }

    /// Opens a path that this file names, with its size. Neither `..` nor a link may lead out of the project.
    pub(crate) fn open_beside(&self, relative: &Path) -> io::Result<(impl Read + use<>, u64)> {
        let directory = absolute(self.directory())?;
        let root = self.project(&directory)?;
        let outside = || {
            let advice = "give a relative path, and run witgate from a directory that holds both files";
            io::Error::other(format!("it leads outside {}; {advice}", root.display()))
        };
        let within = directory.strip_prefix(&root).map_err(|_| outside())?.join(relative);
        let project = Dir::open_ambient_dir(&root, ambient_authority())?;
        // cap-std's refusal differs from the system's in having no error number.
        let escapes =
            |error: &io::Error| error.kind() == io::ErrorKind::PermissionDenied && error.raw_os_error().is_none();
        let metadata = project.metadata(&within).map_err(|error| if escapes(&error) { outside() } else { error })?;
        if !metadata.is_file() {
            return Err(io::Error::other("it is not a file"));
        }
        Ok((project.open(&within)?, metadata.len()))
    }

    pub fn directory(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    /// The widest of the named directory, the working directory and the Git work tree that holds `directory`.
    fn project(&self, directory: &Path) -> io::Result<PathBuf> {
        let work_tree = directory.ancestors().find(|ancestor| ancestor.join(".git").exists()).map(Path::to_owned);
        let candidates = [absolute(&self.named)?, absolute(Path::new(""))?].into_iter().chain(work_tree);
        let widest = candidates.filter(|root| directory.starts_with(root)).min_by_key(|root| root.components().count());
        Ok(widest.unwrap_or_else(|| directory.to_owned()))
    }
}

impl Display for File {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.display().fmt(f)
    }
}

fn absolute(directory: &Path) -> io::Result<PathBuf> {
    Path::new(".").join(directory).canonicalize()
}

pub(crate) fn read_component(source: impl Read, size: Option<u64>, limits: &Limits) -> io::Result<Vec<u8>> {
    read_within(source, size, limits.module_size, || limits.breach(Limit::ModuleSize))
}

/// Reads at most one byte past `limit`, and nothing where `size` already tells.
fn read_within<E: Display>(
    source: impl Read,
    size: Option<u64>,
    Bytes(limit): Bytes,
    breach: impl Fn() -> E,
) -> io::Result<Vec<u8>> {
    let check = |size: u64| if size > limit as u64 { Err(io::Error::other(breach().to_string())) } else { Ok(()) };
    check(size.unwrap_or(0))?;
    let mut bytes = Vec::with_capacity(size.unwrap_or(0) as usize);
    source.take((limit as u64).saturating_add(1)).read_to_end(&mut bytes)?;
    check(bytes.len() as u64)?;
    Ok(bytes)
}
