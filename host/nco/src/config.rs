//! namespace-configuration-operator's kinds, translated into templates.

mod schema;

use std::{collections::HashSet, sync::Arc};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde::Deserialize;
use serde_json::{Value, json};
use witgate_api::{
    format,
    model::{
        Companion, FieldNames, FieldPath, FieldRule, Id, Language, Program, Segment, Source, SourceFile, Template,
        Treatment, Upkeep,
    },
    resources::{ForEach, InvalidSpec},
    schema::conform_resource,
};

pub(crate) type Faults = Vec<InvalidSpec>;

pub const GROUP: &str = "redhatcop.redhat.io";
pub(crate) const VERSION: &str = "v1alpha1";
pub(crate) const API_VERSION: &str = "redhatcop.redhat.io/v1alpha1";
/// The ServiceAccount in witgate's namespace that reads and writes for these kinds.
const ACCOUNT: &str = "witgate-nco";
/// The operator's finalizers. Nothing else would ever remove them.
pub(crate) const FINALIZERS: [&str; 4] =
    ["namespaceconfig-controller", "groupconfig-controller", "userconfig-controller", "namespace-config-operator"];

const USERS: &str = "user.openshift.io/v1";
const SYSTEM_NAMESPACES: [&str; 3] = ["default", "kube-*", "openshift-*"];
/// The operator names no field manager, so the API server names it after its binary.
const FIELD_MANAGER: &str = "manager";
/// The operator writes these into every stored template. `.status` is never written anyway.
const ALWAYS_EXCLUDED: [&str; 3] = [".metadata", ".spec.replicas", ".status"];

/// Messages name a field as `spec.size`, which excludes nothing as it stands.
const EXCLUDED_PATHS: &str = "excludedPaths, with a leading dot";
const FIELD_NAMES: FieldNames = FieldNames {
    subjects: "its subjects",
    selectors: "its selectors",
    label_selector: "spec.labelSelector",
    annotation_selector: "spec.annotationSelector",
    ignore: EXCLUDED_PATHS,
    recreate_for: EXCLUDED_PATHS,
    allow_deletion_of: "the chart's nco.allowDeletionOf",
    missing_account: "install witgate's chart with an nco.mode other than off",
};

#[derive(Debug, PartialEq, Eq)]
pub struct Kind {
    pub(crate) row: format::Kind,
    subject_api_version: &'static str,
    subject: &'static str,
}

const fn kind(
    name: &'static str,
    plural: &'static str,
    subject_api_version: &'static str,
    subject: &'static str,
) -> Kind {
    let role = format::Role::Template;
    let row = format::Kind { group: GROUP, name, plural, versions: &[VERSION], recommended: VERSION, role };
    Kind { row, subject_api_version, subject }
}

pub static KINDS: [Kind; 3] = [
    kind("NamespaceConfig", "namespaceconfigs", "v1", "Namespace"),
    kind("GroupConfig", "groupconfigs", USERS, "Group"),
    kind("UserConfig", "userconfigs", USERS, "User"),
];

/// What holds for all configs of an installation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// The operator's `ALLOW_SYSTEM_NAMESPACES`.
    pub system_namespaces: bool,
    /// The protected kinds that may be deleted.
    pub deletable: Vec<String>,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    label_selector: LabelSelector,
    annotation_selector: LabelSelector,
    identity_extra_field_selector: LabelSelector,
    provider_name: String,
    templates: Vec<ObjectTemplate>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ObjectTemplate {
    object_template: String,
    #[serde(default)]
    excluded_paths: Vec<String>,
}

impl Kind {
    pub(crate) fn named(name: &str) -> Option<&'static Self> {
        KINDS.iter().find(|kind| kind.row.name == name)
    }

    /// Reads a whole object from a file, as strictly as `kubectl apply` would.
    pub fn read(&self, object: &Value, settings: &Settings) -> Result<Template, Faults> {
        if object["apiVersion"] != API_VERSION {
            return Err(vec![InvalidSpec::new("apiVersion", format!("expected {API_VERSION}"))]);
        }
        let mut object = object.clone();
        conform_resource(&self.schema(), &mut object)?;
        let Some(name) = object["metadata"]["name"].as_str().filter(|name| !name.is_empty()) else {
            return Err(vec![InvalidSpec::new("metadata.name", "is required")]);
        };
        self.template(name, &object["spec"], settings).map_err(|fault| vec![fault])
    }

    /// Translates a spec that the API server has accepted.
    pub fn template(&self, name: &str, spec: &Value, settings: &Settings) -> Result<Template, InvalidSpec> {
        let spec = Spec::read(spec)?;
        let file = |(index, part): (usize, &ObjectTemplate)| SourceFile {
            name: format!("spec.templates[{index}].objectTemplate"),
            text: part.object_template.clone(),
        };
        let files = spec.templates.iter().enumerate().map(file).collect();
        let skips = self.subject == "Namespace" && !settings.system_namespaces;
        Ok(Template {
            id: Id { kind: self.row.name.to_owned(), namespace: None, name: name.to_owned() },
            source: Source::Inline(Arc::new(Program { language: Language::GoTemplate, dialect: "nco".into(), files })),
            parameters: json!({}),
            skipped: SYSTEM_NAMESPACES.into_iter().filter(|_| skips).map(str::to_owned).collect(),
            companion: self.needs_identity().then(|| spec.identity()),
            service_account: Some(ACCOUNT.to_owned()),
            other_namespaces: true,
            upkeep: Upkeep {
                adopt: true,
                names: &FIELD_NAMES,
                predecessor: Some(FIELD_MANAGER.to_owned()),
                deletable: settings.deletable.clone(),
                fields: spec.set_once(),
                ..Upkeep::default()
            },
            for_each: ForEach {
                api_version: Some(self.subject_api_version.to_owned()),
                kind: Some(self.subject.to_owned()),
                label_selector: Some(spec.label_selector),
                annotation_selector: Some(spec.annotation_selector),
            },
        })
    }

    /// What is valid in `spec`, and probably not what its author meant.
    pub fn warnings(&self, spec: &Value) -> Faults {
        let Ok(spec) = Spec::read(spec) else { return Vec::new() };
        let mut warnings = Vec::new();
        let is_empty = |selector: &LabelSelector| {
            selector.match_labels.iter().flatten().count() + selector.match_expressions.iter().flatten().count() == 0
        };
        let selectors = [&spec.label_selector, &spec.annotation_selector, &spec.identity_extra_field_selector];
        if spec.provider_name.is_empty() && selectors.into_iter().all(is_empty) {
            let problem = format!("it has no selector, so it selects every {}", self.subject);
            warnings.push(InvalidSpec::new("spec", problem));
        }
        for (index, part) in spec.templates.iter().enumerate() {
            for path in part.excluded_paths.iter().filter(|path| parse_path(path).is_empty()) {
                let problem = format!("{path:?} excludes nothing; write a path such as .spec.containers[0].image");
                warnings.push(InvalidSpec::new(format!("spec.templates[{index}].excludedPaths"), problem));
            }
        }
        warnings
    }

    fn needs_identity(&self) -> bool {
        self.subject == "User"
    }
}

impl Spec {
    fn read(spec: &Value) -> Result<Self, InvalidSpec> {
        let spec = Option::<Self>::deserialize(spec).map_err(|error| InvalidSpec::new("spec", error.to_string()))?;
        Ok(spec.unwrap_or_default())
    }

    fn identity(&self) -> Companion {
        let provider = Some(self.provider_name.clone()).filter(|name| !name.is_empty());
        Companion {
            api_version: USERS,
            kind: "Identity",
            listed_in: "identities",
            reference: "user",
            equals: provider.map(|name| ("providerName", name)),
            selected_field: "extra",
            selector: Some(self.identity_extra_field_selector.clone()),
            selector_origin: "spec.identityExtraFieldSelector",
        }
    }

    /// A path that every template excludes needs no rule for each, so most configs render in one call.
    fn set_once(&self) -> Vec<FieldRule> {
        let sets: Vec<HashSet<_>> = self.templates.iter().map(|part| part.excluded_paths.iter().collect()).collect();
        let shared = sets.into_iter().reduce(|shared, paths| &shared & &paths).unwrap_or_default();
        let mut excluded: Vec<_> = ALWAYS_EXCLUDED.into_iter().map(|path| (None, path)).collect();
        for (index, part) in self.templates.iter().enumerate() {
            let extra = part.excluded_paths.iter().filter(|path| !ALWAYS_EXCLUDED.contains(&path.as_str()));
            excluded.extend(extra.map(|path| ((!shared.contains(path)).then_some(index), path.as_str())));
        }
        // The order in a set means nothing, and must not make the objects look changed.
        excluded.sort_by_key(|(file, path)| (*path, *file));
        excluded.dedup();
        let rules = |(file, text): (Option<usize>, &str)| {
            let rule = move |path| FieldRule { kind: None, name: None, file, path, treatment: Treatment::SetOnce };
            parse_path(text).into_iter().map(rule)
        };
        excluded.into_iter().flat_map(rules).collect()
    }
}

/// Reads an entry of `excludedPaths`: a JSON Pointer written with dots, here with brackets too.
///
/// Gives the paths that `text` may mean. A bare number is an index in a list and a key in a map, so it gives both.
/// Text that is no path gives none, since the operator ignores it.
fn parse_path(text: &str) -> Vec<FieldPath> {
    let mut paths: Vec<_> = [true, false].into_iter().filter_map(|indexes| read_path(text, indexes)).collect();
    paths.dedup();
    paths
}

fn read_path(text: &str, numbers_index: bool) -> Option<FieldPath> {
    let (mut rest, mut segments) = (text.strip_prefix('$').unwrap_or(text), Vec::new());
    while !rest.is_empty() {
        let segment;
        (segment, rest) = match rest.strip_prefix(['.', '/']) {
            Some(after) => {
                let (key, after) = after.split_at(after.find(['.', '/', '[']).unwrap_or(after.len()));
                match key.parse() {
                    _ if key.is_empty() || key == "*" => return None,
                    Ok(index) if numbers_index => (Segment::Index(index), after),
                    _ => (Segment::Key(key.replace("~1", "/").replace("~0", "~")), after),
                }
            }
            None => match rest.strip_prefix("['") {
                Some(after) => after.split_once("']").map(|(key, after)| (Segment::Key(key.to_owned()), after))?,
                None => Segment::bracketed(rest.strip_prefix('[')?)?,
            },
        };
        segments.push(segment);
    }
    (!segments.is_empty()).then_some(FieldPath(segments))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(kind: &str, spec: Value) -> Result<Template, Faults> {
        let object = json!({"apiVersion": "redhatcop.redhat.io/v1alpha1", "kind": kind, "metadata": {"name": "a"}, "spec": spec});
        Kind::named(kind).unwrap().read(&object, &Settings::default())
    }

    #[test]
    fn advice_to_exclude_a_field_tells_of_the_dot_that_it_needs() {
        let names = config("GroupConfig", json!({})).unwrap().upkeep.names;
        assert_eq!([names.ignore, names.recreate_for], ["excludedPaths, with a leading dot"; 2]);
    }

    #[test]
    fn the_exclusions_that_the_operator_writes_back_change_nothing() {
        let with =
            |paths| config("NamespaceConfig", json!({"templates": [{"objectTemplate": "", "excludedPaths": paths}]}));
        let stored = with(json!([".status", ".secrets", ".spec.replicas", ".metadata"])).unwrap();
        assert_eq!(stored, with(json!([".secrets"])).unwrap());
        assert_ne!(stored, with(json!([])).unwrap());
    }

    #[test]
    fn a_field_from_old_documentation_is_refused_and_does_not_select_everything() {
        for (kind, field) in
            [("NamespaceConfig", "selector"), ("UserConfig", "provider"), ("GroupConfig", "providerName")]
        {
            let faults = config(kind, json!({field: "x"})).unwrap_err();
            assert!(faults[0].to_string().starts_with(&format!("spec.{field}: unknown field")), "{faults:?}");
        }
    }

    #[test]
    fn an_empty_selector_and_a_path_without_its_dot_are_warned_of() {
        let spec =
            json!({"labelSelector": {}, "templates": [{"objectTemplate": "", "excludedPaths": ["data", ".data"]}]});
        let fields: Vec<_> = KINDS[0].warnings(&spec).into_iter().map(|warning| warning.field).collect();
        assert_eq!(fields, ["spec", "spec.templates[0].excludedPaths"]);
        assert_eq!(KINDS[2].warnings(&json!({"providerName": "ldap"})), []);
    }

    #[test]
    fn dots_brackets_and_escapes_have_their_evident_meaning() {
        let shown = |text| parse_path(text).iter().map(ToString::to_string).collect::<Vec<_>>().join(" ");
        for (text, expected) in [
            ("$.spec.rbac.policy", "spec.rbac.policy"),
            (".a.0.b", "a[0].b a.0.b"),
            (".a[12].b", "a[12].b"),
            (".a[0]", "a[0]"),
            (".a[*].b[name=c]", "a[*].b[name=c]"),
            (".data.a~1b~0", r#"data["a/b~"]"#),
            (".data['ca.crt']", r#"data["ca.crt"]"#),
            ("/spec/size", "spec.size"),
        ] {
            assert_eq!(shown(text), expected, "{text}");
        }
        for text in ["", "$", ".", "spec.size", ".a..b", ".a.*.b", ".a[", ".a[?(@.b)]", ".a['b"] {
            assert_eq!(shown(text), "", "{text}");
        }
    }
}
