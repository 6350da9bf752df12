//! The index that `witgate export` writes. The files that it lists stand for a cluster, and are never checked.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    path::{Path, PathBuf},
    sync::Arc,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use witgate_api::{
    GROUP,
    model::Owner,
    resources::{KindSelector, Operation},
    schema::decode_resource,
};
use witgate_evaluate::TenantRules;
use witgate_limits::Setting;
use witgate_manifest::{Error, Manifest, Manifests};

use crate::terminal;

const API_VERSION: &str = "export.witgate.dev/v1alpha1";
const KIND: &str = "ClusterExport";

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Index {
    /// False while the files are being replaced.
    pub(crate) complete: bool,
    /// The namespaces whose policies the export holds. Empty means all.
    pub(crate) namespaces: Vec<String>,
    pub(crate) installation: ControllerFlags,
    pub(crate) data: Vec<ExportedKind>,
    /// A sentence for each thing that may make a verdict differ from the cluster's.
    pub(crate) left_out: Vec<String>,
    /// Paths relative to the index.
    pub(crate) files: BTreeSet<String>,
}

/// The controller's flags that affect a verdict.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ControllerFlags {
    pub(crate) namespace: String,
    pub(crate) exempt_namespaces: Vec<String>,
    pub(crate) tenant_kinds: Vec<KindSelector>,
    pub(crate) constraint_operations: Vec<Operation>,
    pub(crate) gatekeeper_cel: bool,
    /// As for `--limit`.
    pub(crate) limits: Vec<String>,
}

/// A kind whose objects were exported, so an object that is not in the files is not in the cluster.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub(crate) struct ExportedKind {
    pub(crate) group: String,
    pub(crate) kind: String,
    /// Empty means all.
    pub(crate) namespaces: Vec<String>,
}

/// An export among the files.
pub(crate) struct Export {
    pub(crate) index: Arc<Index>,
    /// How many of the objects are from the export. They come first, so another object of the same name replaces them.
    pub(crate) size: usize,
}

/// The chart's defaults.
impl Default for ControllerFlags {
    fn default() -> Self {
        Self {
            namespace: "witgate-system".to_owned(),
            exempt_namespaces: ["kube-system", "kube-node-lease", "witgate-system"].map(String::from).into(),
            tenant_kinds: TenantRules::default().kinds,
            constraint_operations: vec![Operation::Create, Operation::Update],
            gatekeeper_cel: true,
            limits: Vec::new(),
        }
    }
}

impl Index {
    pub(crate) fn is_index(manifest: &Manifest) -> bool {
        manifest.kind() == KIND && manifest.api_version() == API_VERSION
    }

    pub(crate) fn read(manifest: &Manifest) -> Result<Self, Error> {
        decode_resource(Value::clone(&manifest.value)).map_err(|faults| manifest.site.invalid(faults))
    }

    pub(crate) fn to_object(&self) -> Value {
        let mut object = json!(self);
        object["apiVersion"] = API_VERSION.into();
        object["kind"] = KIND.into();
        object
    }

    /// The flag of `export` that adds a kind, within the chosen namespaces or `beyond` them.
    pub(crate) fn flag_for(group: &str, kind: &str, beyond: bool) -> String {
        let flag = if beyond { "everywhere" } else { "include" };
        format!("--{flag} {kind}.{group}").trim_end_matches('.').to_owned()
    }

    /// Whether it holds all of a kind in `namespace`, or without one everywhere.
    pub(crate) fn holds(&self, group: &str, kind: &str, namespace: Option<&str>) -> bool {
        let covers = |held: &ExportedKind| {
            held.namespaces.is_empty() || held.namespaces.iter().any(|name| Some(&**name) == namespace)
        };
        self.data.iter().any(|held| held.group == group && held.kind == kind && covers(held))
    }
}

impl Export {
    /// Takes the index out of `files`, and moves the objects of the files that it lists to the front.
    pub(crate) fn take(files: &mut Manifests) -> Result<Option<Self>, Error> {
        let indexes: Vec<_> = files.objects.extract_if(.., |object| Index::is_index(object)).collect();
        let Some(manifest) = indexes.first() else { return Ok(None) };
        let index = Index::read(manifest)?;
        if let Some(second) = indexes.get(1) {
            return Err(second.site.error("kind", format!("there is another export at {}; give one", manifest.site)));
        }
        if !index.complete {
            return Err(manifest.site.error("complete", "this export was interrupted; run witgate export again"));
        }
        for gap in &index.left_out {
            terminal::warn(format_args!("left out of the export: {gap}"));
        }
        let directory = manifest.site.file().path().parent().unwrap_or(Path::new(""));
        let mut listed = HashMap::new();
        for file in &index.files {
            let missing = |error| manifest.site.error("files", format!("cannot find {file:?}: {error}; export again"));
            listed.insert(directory.join(file).canonicalize().map_err(missing)?, file);
        }
        let mut read = HashSet::<&String>::new();
        // The objects of one file follow each other, so each path is resolved once.
        let mut last_path = PathBuf::new();
        let mut last_is_listed = false;
        let is_listed = |object: &mut Manifest| {
            let path = object.site.file().path();
            if last_path != path {
                let file = path.canonicalize().ok().and_then(|path| listed.get(&path));
                read.extend(file.copied());
                last_path = path.to_owned();
                last_is_listed = file.is_some();
            }
            last_is_listed
        };
        let exported: Vec<_> = files.objects.extract_if(.., is_listed).collect();
        // The objects of a missing file would look absent from the cluster.
        if let Some(file) = index.files.iter().find(|file| file.ends_with(".yaml") && !read.contains(file)) {
            let cause = format!("{file:?} is empty or not among the files; give the export's whole directory");
            return Err(manifest.site.error("files", cause));
        }
        let size = exported.len();
        files.objects.splice(..0, exported);
        Ok(Some(Self { index: Arc::new(index), size }))
    }

    /// The controller's limits. A limit that this version does not know is skipped.
    pub(crate) fn limits(&self) -> impl Iterator<Item = Setting> {
        self.index.installation.limits.iter().filter_map(|setting| setting.parse().ok())
    }

    /// The export's namespace, if it has exactly one.
    pub(crate) fn home(&self) -> Option<&str> {
        if let [only] = self.index.namespaces.as_slice() { Some(only) } else { None }
    }

    /// Drops the policies of the tenants outside `namespaces`, to save loading them. Returns how many it dropped.
    pub(crate) fn narrow(&mut self, files: &mut Manifests, namespaces: &BTreeSet<String>) -> usize {
        let is_unused = |object: &mut Manifest| {
            object.group() == GROUP && object.namespace().is_some_and(|name| !namespaces.contains(name))
        };
        let dropped = files.objects.extract_if(..self.size, is_unused).count();
        self.size -= dropped;
        dropped
    }
}

/// Where an owner's modules are, as the parts of a path.
pub(crate) fn module_directory(owner: &Owner) -> Vec<&str> {
    match owner {
        Owner::Cluster => vec!["modules", "cluster"],
        Owner::Tenant(namespace) => vec!["modules", "namespaces", namespace],
    }
}
