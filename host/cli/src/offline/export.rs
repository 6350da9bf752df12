//! What files say about their cluster: the index that `witgate export` writes, and the formats' configuration. The
//! files that an index lists stand for the cluster, and are never checked.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    path::PathBuf,
    sync::Arc,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use witgate_api::{
    model::{Owner, Policy, Settings},
    resources::{KindSelector, Operation},
    schema::decode_resource,
};
use witgate_evaluate::{Gap, Glob, SyncedData, SyncedKind, TenantRules};
use witgate_manifest::{Error, Manifest, Manifests};
use witgate_modules::oci::{OciError, TrustedRoots};

use super::is_namespace;
use crate::{formats::FORMATS, terminal};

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
    /// The text of each.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) trusted_roots: Vec<String>,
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
            trusted_roots: Vec::new(),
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
        let directory = manifest.site.file().directory();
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

    pub(crate) fn limits(&self) -> &[String] {
        &self.index.installation.limits
    }
}

/// Where an owner's modules are, as the parts of a path.
pub(crate) fn module_directory(owner: &Owner) -> Vec<&str> {
    match owner {
        Owner::Cluster => vec!["modules", "cluster"],
        Owner::Tenant(namespace) => vec!["modules", "namespaces", namespace],
    }
}

/// What narrows policies in a cluster, beside their own match: the formats' configuration, and an export's settings.
/// The default narrows nothing.
#[derive(Default)]
pub(crate) struct ClusterSettings {
    pub(crate) export: Option<Export>,
    pub(crate) of_formats: Settings,
    unsynced: Vec<Glob>,
}

impl ClusterSettings {
    pub(crate) fn new(objects: &[Manifest], export: Option<Export>) -> Result<Self, Error> {
        let values: Vec<_> = objects.iter().map(|object| &object.value).collect();
        let mut of_formats = Settings::default();
        for format in FORMATS.iter() {
            of_formats.add(&format.settings(&values).map_err(|(index, faults)| objects[index].site.invalid(faults))?);
        }
        Ok(Self { export, unsynced: Glob::list(&of_formats.unsynced_namespaces), of_formats })
    }

    /// How many of the objects are from the export.
    pub(super) fn exported(&self) -> usize {
        self.export.as_ref().map_or(0, |export| export.size)
    }

    pub(crate) fn flags(&self) -> Option<&ControllerFlags> {
        self.export.as_ref().map(|export| &export.index.installation)
    }

    /// The export's, and the user's own.
    pub(crate) fn trusted_roots(&self) -> Result<TrustedRoots, OciError> {
        TrustedRoots::of_user(self.flags().map_or(&[], |flags| &flags.trusted_roots))
    }

    pub(super) fn tenant_rules(&self) -> TenantRules {
        let Some(flags) = self.flags() else { return TenantRules::default() };
        TenantRules { kinds: flags.tenant_kinds.clone(), ..TenantRules::installed_in(&flags.namespace) }
    }

    /// Keeps from `policy` the requests that the API server does not send.
    pub(super) fn narrow_policy(&self, policy: &mut Policy) {
        let Some(flags) = self.flags() else { return };
        policy.matches.excluded_namespaces.extend_from_slice(&flags.exempt_namespaces);
        if policy.conventions.uses_installed_operations
            && policy.rule().is_none()
            && policy.admission_operations.is_empty()
        {
            policy.admission_operations.clone_from(&flags.constraint_operations);
        }
    }

    /// Whether `data.inventory` holds `object`. Without an export, every kind counts as synced.
    pub(crate) fn syncs(&self, object: &Manifest) -> bool {
        let namespace = if is_namespace(object) { object.name() } else { object.namespace().unwrap_or_default() };
        let mut synced = self.of_formats.synced.iter();
        (self.export.is_none()
            || synced.any(|synced| synced.kind == object.kind() && synced.api_version() == object.api_version()))
            && !self.unsynced.iter().any(|glob| glob.matches(namespace))
    }

    /// Fills `data.inventory`. With an export, only the export's objects exist so far.
    pub(super) fn sync(&self, data: &SyncedData, objects: &[Manifest]) {
        let existing = self.export.as_ref().map_or(objects, |export| &objects[..export.size]);
        for object in existing.iter().filter(|object| self.syncs(object)) {
            super::add_to_inventory(data, &object.value);
        }
        let Some(Export { index, .. }) = &self.export else { return };
        let declared = self.of_formats.synced.iter().map(|synced| {
            let flag = Index::flag_for(&synced.group, &synced.kind, !index.namespaces.is_empty());
            let cause = format!("the export does not hold every {}; export with {flag}", synced.kind);
            let gap = (!index.holds(&synced.group, &synced.kind, None)).then_some(Gap::Unreadable(cause));
            SyncedKind { api_version: synced.api_version(), kind: synced.kind.clone(), gap }
        });
        data.declare(declared.collect());
    }
}
