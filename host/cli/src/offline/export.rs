//! The index that `witgate export` writes. The files that it lists stand for a cluster, and are never judged.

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
    format::UNLOADED,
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
    /// Those whose policies it holds. Empty means all.
    pub(crate) namespaces: Vec<String>,
    pub(crate) installation: Installation,
    pub(crate) data: Vec<Held>,
    /// A sentence for each thing that may make a verdict differ from the cluster's.
    pub(crate) left_out: Vec<String>,
    /// Relative to the index.
    pub(crate) files: BTreeSet<String>,
}

/// The controller's flags that bear on a verdict.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Installation {
    pub(crate) namespace: String,
    pub(crate) exempt_namespaces: Vec<String>,
    pub(crate) tenant_kinds: Vec<KindSelector>,
    pub(crate) constraint_operations: Vec<Operation>,
    pub(crate) gatekeeper_cel: bool,
    /// As for `--limit`.
    pub(crate) limits: Vec<String>,
}

/// A kind whose objects were exported, so that one that is absent does not exist.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Held {
    pub(crate) group: String,
    pub(crate) kind: String,
    /// Empty means all.
    pub(crate) namespaces: Vec<String>,
}

/// An export among the files.
pub(crate) struct Export {
    pub(crate) index: Arc<Index>,
    /// How many of the objects are its own. They come first, so that any other of the same name replaces them.
    pub(crate) size: usize,
}

/// The chart's defaults.
impl Default for Installation {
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
    pub(crate) fn read(manifest: &Manifest) -> Option<Result<Self, Error>> {
        let decode = || decode_resource(Value::clone(&manifest.value)).map_err(|faults| manifest.site.invalid(faults));
        is_index(manifest).then(decode)
    }

    pub(crate) fn to_object(&self) -> Value {
        let mut object = json!(self);
        (object["apiVersion"], object["kind"]) = (API_VERSION.into(), KIND.into());
        object
    }

    /// The flag of `export` that adds a kind, within the chosen namespaces or `beyond` them.
    pub(crate) fn flag_for(group: &str, kind: &str, beyond: bool) -> String {
        let flag = if beyond { "everywhere" } else { "include" };
        format!("--{flag} {kind}.{group}").trim_end_matches('.').to_owned()
    }

    /// Whether it holds all of a kind in `namespace`, or without one everywhere.
    pub(crate) fn holds(&self, group: &str, kind: &str, namespace: Option<&str>) -> bool {
        let covers =
            |held: &Held| held.namespaces.is_empty() || held.namespaces.iter().any(|own| Some(&**own) == namespace);
        self.data.iter().any(|held| held.group == group && held.kind == kind && covers(held))
    }
}

impl Export {
    /// Takes the index out of `files`, and moves the objects of the files that it lists to the front.
    pub(crate) fn take(files: &mut Manifests) -> Result<Option<Self>, Error> {
        let indexes: Vec<_> = files.objects.extract_if(.., |object| is_index(object)).collect();
        let Some((manifest, index)) = indexes.first().and_then(|own| Some((own, Index::read(own)?))) else {
            return Ok(None);
        };
        let index = index?;
        if let Some(second) = indexes.get(1) {
            return Err(second.site.error("kind", format!("there is another export at {}; give one", manifest.site)));
        }
        if !index.complete {
            return Err(manifest.site.error("complete", "this export was interrupted; run witgate export again"));
        }
        index.left_out.iter().for_each(|gap| terminal::warn(format_args!("left out of the export: {gap}")));
        let directory = manifest.site.file().path().parent().unwrap_or(Path::new(""));
        let locate = |file: &String| {
            let missing = |error| manifest.site.error("files", format!("cannot find {file:?}: {error}; export again"));
            directory.join(file).canonicalize().map_err(missing)
        };
        let listed = index.files.iter().map(|file| Ok((locate(file)?, file)));
        let listed: HashMap<PathBuf, &String> = listed.collect::<Result<_, Error>>()?;
        let (mut last, mut read) = ((PathBuf::new(), false), HashSet::<&String>::new());
        let is_listed = |object: &mut Manifest| {
            let path = object.site.file().path();
            if last.0 != path {
                let own = path.canonicalize().ok().and_then(|path| listed.get(&path));
                read.extend(own.copied());
                last = (path.to_owned(), own.is_some());
            }
            last.1
        };
        let own: Vec<_> = files.objects.extract_if(.., is_listed).collect();
        // What is missing would pass for absent from the cluster.
        if let Some(file) = index.files.iter().find(|file| file.ends_with(".yaml") && !read.contains(file)) {
            let cause = format!("{file:?} is empty or not among the files; give the export's whole directory");
            return Err(manifest.site.error("files", cause));
        }
        let size = own.len();
        files.objects.splice(..0, own);
        Ok(Some(Self { index: Arc::new(index), size }))
    }

    /// The controller's. One that this version does not know cannot matter to it.
    pub(crate) fn limits(&self) -> impl Iterator<Item = Setting> {
        self.index.installation.limits.iter().filter_map(|setting| setting.parse().ok())
    }

    /// The one namespace that it was made for.
    pub(crate) fn home(&self) -> Option<&str> {
        if let [only] = self.index.namespaces.as_slice() { Some(only) } else { None }
    }

    /// Drops its tenants' policies but for those of `namespaces`, which spares loading them. Says how many went.
    pub(crate) fn narrow(&mut self, files: &mut Manifests, namespaces: &BTreeSet<String>) -> usize {
        let is_idle = |object: &mut Manifest| {
            object.group() == GROUP && object.namespace().is_some_and(|own| !namespaces.contains(own))
        };
        let dropped = files.objects.extract_if(..self.size, is_idle).count();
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

/// Why the cluster could not load this policy.
pub(super) fn unloaded(policy: &Manifest) -> Option<&str> {
    policy.value["metadata"]["annotations"][UNLOADED].as_str()
}

fn is_index(manifest: &Manifest) -> bool {
    manifest.kind() == KIND && manifest.api_version() == API_VERSION
}
