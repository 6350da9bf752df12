//! The file and line of an object, as a CI system wants them: from the root of the repository.

use std::{
    collections::{HashMap, VecDeque},
    env,
    path::{self, Component, Path, PathBuf},
    sync::Arc,
};

use witgate_limits::Limits;
use witgate_manifest::{Depth, Manifest, Site};

/// How the reader names standard input.
const PIPED: &str = "<stdin>";
/// What `helm template` puts below each `---`.
const SOURCE: &str = "# Source: ";

#[derive(Clone, Debug, Default)]
pub(crate) struct Place {
    pub(crate) file: Arc<str>,
    /// Counts from 1.
    pub(crate) line: usize,
}

impl Place {
    pub(crate) fn new(path: &Path, line: usize) -> Self {
        // A CI system does not find `a/../b`.
        let has_parent_dir = path.components().any(|part| part == Component::ParentDir);
        let absolute = if has_parent_dir { path.canonicalize() } else { path::absolute(path) };
        let absolute = absolute.unwrap_or_else(|_| path.to_owned());
        let workspace = env::var_os("GITHUB_WORKSPACE").map(PathBuf::from);
        let roots = [workspace.as_ref().and_then(|root| root.canonicalize().ok()), workspace, env::current_dir().ok()];
        let relative = roots.iter().flatten().find_map(|root| absolute.strip_prefix(root).ok());
        let file = if path == PIPED { Path::new("stdin") } else { relative.unwrap_or(path) };
        Self { file: file.to_string_lossy().into(), line }
    }

    pub(crate) fn of(site: &Site, field: &str) -> Self {
        Self::new(site.file().path(), site.line(field))
    }
}

/// Finds the place of each object. For an object that Helm has piped in, that place is in the chart's template.
pub(crate) struct Places<'a> {
    chart: Option<&'a Path>,
    limits: &'a Limits,
    /// Each document of standard input: the line before its content, and its template.
    documents: Option<Vec<(usize, Option<String>)>>,
    templates: HashMap<String, Template>,
    /// Each file's name is worked out once, and shared by its objects.
    files: HashMap<PathBuf, Place>,
}

struct Template {
    path: PathBuf,
    /// The lines that state each kind.
    kinds: HashMap<String, VecDeque<usize>>,
}

impl<'a> Places<'a> {
    pub(crate) fn new(chart: Option<&'a Path>, limits: &'a Limits) -> Self {
        Self { chart, limits, documents: None, templates: HashMap::new(), files: HashMap::new() }
    }

    /// Objects must be asked for in their order.
    pub(crate) fn of(&mut self, object: &Manifest) -> Place {
        let file = object.site.file();
        let line = object.site.line("");
        if file.path() != PIPED {
            let first = self.files.entry(file.path().to_owned()).or_insert_with(|| Place::new(file.path(), line));
            return Place { line, ..first.clone() };
        }
        let documents = self.documents.get_or_insert_with(|| documents(file.text()));
        let Some((start, Some(source))) = documents[..documents.partition_point(|(start, _)| *start < line)].last()
        else {
            return Place::new(file.path(), line);
        };
        let read = || Template::read(source, self.chart, self.limits);
        let template = self.templates.entry(source.clone()).or_insert_with(read);
        // Rendering moves lines. A loop makes several objects of one `kind:`, so the last one stays.
        let stated = template.kinds.get_mut(object.kind());
        let stated = stated.and_then(|lines| if lines.len() > 1 { lines.pop_front() } else { lines.front().copied() });
        Place::new(&template.path, stated.unwrap_or(if template.kinds.is_empty() { line - start } else { 1 }))
    }
}

fn documents(text: &str) -> Vec<(usize, Option<String>)> {
    let mut documents = Vec::<(_, Option<String>)>::new();
    let mut is_start = true;
    for (line, number) in text.lines().zip(1..) {
        let source = line.strip_prefix(SOURCE).filter(|_| is_start);
        is_start = line.split_whitespace().next() == Some("---") && line.starts_with('-');
        // Helm copies a file of `crds/` whole, below one comment.
        let is_copied = matches!(documents.last(), Some((_, Some(last))) if is_crd_file(last));
        if source.is_some() || is_start && !is_copied {
            documents.push((number, source.map(|source| source.trim().to_owned())));
        }
    }
    documents
}

fn is_crd_file(source: &str) -> bool {
    source.split('/').rfind(|part| ["crds", "templates"].contains(part)) == Some("crds")
}

impl Template {
    /// `source` starts with the chart's name, which says little about its directory.
    fn read(source: &str, chart: Option<&Path>, limits: &Limits) -> Self {
        let source = Path::new(source);
        let within: PathBuf = source.components().skip(1).collect();
        let candidates = match chart {
            _ if !source.components().all(|part| matches!(part, Component::Normal(_))) => Vec::new(),
            Some(chart) => vec![chart.join(&within)],
            None => vec![source.to_owned(), within, Path::new("charts").join(source)],
        };
        let found = candidates.iter().find(|path| path.is_file());
        let files = witgate_manifest::find(found.as_slice(), Depth::Top).unwrap_or_default();
        let mut kinds = HashMap::<_, VecDeque<_>>::new();
        for file in files.iter().filter_map(|file| file.read(limits).ok()) {
            for (line, number) in file.text().lines().zip(1..) {
                if let Some(kind) = line.strip_prefix("kind:").and_then(|rest| rest.split_whitespace().next()) {
                    kinds.entry(kind.trim_matches(['"', '\'']).to_owned()).or_default().push_back(number);
                }
            }
        }
        Self { path: found.or(candidates.first()).map_or(source, PathBuf::as_path).to_owned(), kinds }
    }
}
