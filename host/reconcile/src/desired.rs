//! What should exist, cleaned once and never touched by a server's answer.

use std::collections::{BTreeSet, HashSet};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use witgate_api::{
    model::{FieldPath, Treatment, Upkeep},
    resources::Ownership,
};
use witgate_cluster::DiscoveryError;
use witgate_semantics::{
    kubernetes::{items, text},
    output::has_status,
};

use crate::{Digest, Digester, ObjectKey, Problem, Reason, left_alone, record::Origin, schema::stringify};

/// Selects generated objects for watches. It proves nothing, since anyone can set it.
pub const MANAGED: &str = "witgate.dev/managed";
pub(crate) const MANAGED_SELECTOR: &str = "witgate.dev/managed=true";
/// Names what generated an object.
pub const GENERATED_BY: &str = "witgate.dev/generated-by";
/// Says whether witgate created or adopted an object, for a template that takes it over without a record.
pub(crate) const ORIGIN: &str = "witgate.dev/origin";
/// Names the pull secrets that a template has added to an adopted ServiceAccount.
const PULL_SECRETS: &str = "witgate.dev/pull-secrets";
/// The annotations that witgate adds.
pub(crate) const ANNOTATIONS: [&str; 3] = [GENERATED_BY, ORIGIN, PULL_SECRETS];

const SET_BY_SERVER: [&str; 8] = [
    "uid",
    "resourceVersion",
    "managedFields",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "selfLink",
];

/// One object that should exist.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Desired {
    pub key: ObjectKey,
    pub(crate) api_version: String,
    #[serde(default)]
    pub(crate) ownership: Ownership,
    #[serde(default)]
    pub(crate) has_status: bool,
    /// Covers the fields that are kept in place, and the rules for the others. Equal digests need the same writes.
    pub digest: Digest,
    /// Present if any part of the object may come from a Secret.
    #[serde(rename = "discretion")]
    pub(crate) public_words: Option<PublicWords>,
    /// Whether it was rendered with a status that is not written.
    #[serde(skip)]
    pub loses_status: bool,
    /// As text, which takes a tenth of the memory.
    json: Box<str>,
    rules: Vec<(FieldPath, Treatment)>,
}

/// Cleans the objects and puts them in the order in which they are applied. Each comes with the position of the
/// source's file that made it. If any of them may come from a Secret, `public` has the text that is known not to.
pub fn prepare(
    objects: impl IntoIterator<Item = (Value, usize)>,
    upkeep: &Upkeep,
    digester: &Digester,
    public: Option<&str>,
) -> Result<Vec<Desired>, Problem> {
    let public: Option<HashSet<_>> = public.map(|text| words(text).collect());
    let objects = objects.into_iter();
    // The list is kept for as long as the subject, so it gets no spare room.
    let mut all = Vec::with_capacity(objects.size_hint().0);
    for (object, file) in objects {
        all.push(Desired::new(object, file, upkeep, digester, public.as_ref())?);
    }
    all.sort_by(|a, b| (rank(&a.key), &a.key).cmp(&(rank(&b.key), &b.key)));
    match all.windows(2).find(|pair| pair[0].key == pair[1].key) {
        Some(pair) => Err(Problem::new(Reason::Claimed, "generated twice; give each its own name").about(&pair[0].key)),
        None => Ok(all),
    }
}

/// What others need comes first, limits come before what they limit, and webhooks come last.
pub(crate) fn rank(key: &ObjectKey) -> u8 {
    match (key.group.as_str(), key.kind.as_str()) {
        ("", "Namespace") | ("apiextensions.k8s.io", _) => 0,
        ("", "ResourceQuota" | "LimitRange") | ("networking.k8s.io", "NetworkPolicy") => 1,
        ("", "ServiceAccount") | ("rbac.authorization.k8s.io", "Role" | "ClusterRole") => 2,
        ("rbac.authorization.k8s.io" | "scheduling.k8s.io" | "storage.k8s.io", _) => 3,
        ("", "ConfigMap" | "Secret" | "PersistentVolume" | "PersistentVolumeClaim" | "Service") => 3,
        ("admissionregistration.k8s.io", _) => 5,
        _ => 4,
    }
}

impl Desired {
    fn new(
        mut object: Value,
        file: usize,
        upkeep: &Upkeep,
        digester: &Digester,
        public: Option<&HashSet<&str>>,
    ) -> Result<Self, Problem> {
        let key = ObjectKey::of(&object);
        let api_version = text(&object["apiVersion"]).to_owned();
        if key.kind.is_empty() || api_version.is_empty() || ["", ".", ".."].contains(&key.name.as_str()) {
            return Err(Problem::new(Reason::Invalid, "every object needs apiVersion, kind and metadata.name"));
        }
        let ownership = upkeep.ownership;
        let loses_status = has_status(&object) && ownership != Ownership::Fields;
        let has_status = has_status(&object) && ownership == Ownership::Fields;
        if !has_status && let Some(fields) = object.as_object_mut() {
            fields.remove("status");
        }
        clean(&mut object, &key).map_err(|problem| Problem::new(Reason::Invalid, problem).about(&key))?;
        let rules =
            upkeep.rules_for(&key.kind, &key.name, file).map(|rule| (rule.path.clone(), rule.treatment)).collect();
        let json: Box<str> = object.to_string().into();
        let public_words = public.map(|public| PublicWords::new(&json, public));
        let digest = Digest::default();
        let mut desired =
            Self { key, api_version, ownership, has_status, digest, public_words, loses_status, json, rules };
        let patterns: Vec<_> = desired.left_alone().map(ToString::to_string).collect();
        // All are found first and removed backwards, since taking an item out of a list moves the later ones.
        for path in BTreeSet::from_iter(desired.left_alone_in(&object)).iter().rev() {
            left_alone::remove(&mut object, path);
        }
        let treatment = if ownership.is_objects() { json!(patterns) } else { json!(ownership) };
        desired.digest = digester.digest(Value::Array(vec![object, treatment]));
        Ok(desired)
    }

    /// In bytes, as JSON.
    pub fn size(&self) -> usize {
        self.json.len()
    }

    /// Whether its values must stay out of messages.
    pub(crate) fn is_confidential(&self) -> bool {
        self.public_words.is_some() || self.key.is("", "Secret")
    }

    /// The object's key as it may be shown. Until the kind is known to be served, the kind may be a secret too.
    pub fn shown(&self, is_served: bool) -> ObjectKey {
        let Some(public_words) = &self.public_words else { return self.key.clone() };
        let key = public_words.key(&self.key);
        if is_served {
            key
        } else {
            ObjectKey { group: public_words.name(&key.group), kind: public_words.name(&key.kind), ..key }
        }
    }

    pub(crate) fn shown_path(&self, path: &str) -> String {
        self.public_words.as_ref().map_or_else(|| path.to_owned(), |public_words| public_words.path(path))
    }

    /// Says that the problem is with this object.
    pub(crate) fn name_in(&self, problem: Problem) -> Problem {
        problem.of_object(&self.api_version, &self.shown(true))
    }

    /// As [`Self::name_in`], for a failure to find its kind.
    pub(crate) fn kind_not_found(&self, error: DiscoveryError) -> Problem {
        let problem = Problem::from(error);
        let is_public = |words: &PublicWords| words.allows(&self.api_version) && words.allows(&self.key.kind);
        if self.public_words.as_ref().is_none_or(is_public) {
            return self.name_in(problem);
        }
        let message = "its kind cannot be found; the details are withheld, since they may quote a Secret";
        Problem::new(problem.reason, message).of_object(HIDDEN, &self.shown(false))
    }

    pub(crate) fn paths(&self, treatment: Treatment) -> impl Iterator<Item = &FieldPath> {
        self.rules.iter().filter(move |(_, given)| *given == treatment).map(|(path, _)| path)
    }

    /// The fields that belong to others once the object exists.
    pub(crate) fn left_alone(&self) -> impl Iterator<Item = &FieldPath> {
        self.paths(Treatment::SetOnce).chain(self.paths(Treatment::Ignore))
    }

    pub(crate) fn leaves_fields_alone(&self) -> bool {
        self.left_alone().next().is_some()
    }

    /// Where `object` has the fields that are left alone.
    pub(crate) fn left_alone_in(&self, object: &Value) -> Vec<FieldPath> {
        self.left_alone().flat_map(|path| path.find(object)).map(|(found, _)| found).collect()
    }

    /// The object as it was rendered.
    pub(crate) fn rendered(&self) -> Value {
        self.json.parse().unwrap_or_else(|_| json!({}))
    }

    /// The API server replaces a ServiceAccount's pull secrets as a whole, which would remove those of the tenant.
    pub(crate) fn joins_pull_secrets(&self, origin: Origin) -> bool {
        origin != Origin::Created && self.key.is("", "ServiceAccount")
    }

    /// What to apply over `live`, or to create without it.
    pub(crate) fn body(&self, owner: &str, origin: Origin, live: Option<&Value>) -> Value {
        let mut body = self.rendered();
        for path in self.paths(Treatment::Ignore) {
            left_alone::remove(&mut body, path);
        }
        if let Some(live) = live {
            left_alone::carry_over(&mut body, live, self.left_alone());
        }
        body["apiVersion"] = json!(self.api_version);
        body["kind"] = json!(self.key.kind);
        let metadata = &mut body["metadata"];
        metadata["name"] = json!(self.key.name);
        if let Some(namespace) = &self.key.namespace {
            metadata["namespace"] = json!(namespace);
        }
        if !self.ownership.is_objects() {
            return body;
        }
        metadata["labels"][MANAGED] = json!("true");
        metadata["annotations"][GENERATED_BY] = json!(owner);
        if origin != Origin::Unknown {
            metadata["annotations"][ORIGIN] = json!(origin);
        }
        if self.joins_pull_secrets(origin) {
            join_pull_secrets(&mut body, live.unwrap_or(&Value::Null));
        }
        body
    }
}

/// Changes `body` so that applying it keeps the pull secrets that a tenant has added to `live`.
fn join_pull_secrets(body: &mut Value, live: &Value) {
    let names = |account: &Value| -> Vec<String> {
        items(&account["imagePullSecrets"]).map(|secret| text(&secret["name"]).to_owned()).collect()
    };
    let wanted = names(body);
    let earlier = live["metadata"]["annotations"][PULL_SECRETS].as_str();
    if wanted.is_empty() && earlier.is_none() {
        return;
    }
    let was_ours = |name: &String| earlier.unwrap_or_default().split(',').any(|ours| ours == name);
    let mut all = names(live);
    all.retain(|name| wanted.contains(name) || !was_ours(name));
    let ours: Vec<_> = wanted.into_iter().filter(|name| was_ours(name) || !all.contains(name)).collect();
    body["metadata"]["annotations"][PULL_SECRETS] = json!(ours.join(","));
    let missing: Vec<_> = ours.into_iter().filter(|name| !all.contains(name)).collect();
    body["imagePullSecrets"] = all.iter().chain(&missing).map(|name| json!({"name": name})).collect();
}

fn clean(object: &mut Value, key: &ObjectKey) -> Result<(), String> {
    let Some(object) = object.as_object_mut() else { return Ok(()) };
    if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.retain(|field, _| !SET_BY_SERVER.contains(&field.as_str()));
        for field in ["labels", "annotations"] {
            let mut strings = take_strings(metadata, field).ok_or(format!("metadata.{field} must be a map"))?;
            strings.remove("kubectl.kubernetes.io/last-applied-configuration");
            metadata.insert(field.to_owned(), strings.into());
        }
    }
    // The aggregation controller owns the rules, and even an empty list would wipe them at each apply.
    if is_aggregated(key, object) {
        object.remove("rules");
    }
    // Ownership of `stringData` says nothing about `data`, so a key dropped from it would stay for ever.
    if key.is("", "Secret") && object.contains_key("stringData") {
        let plain = take_strings(object, "stringData").ok_or("stringData must be a map")?;
        let mut data = take_strings(object, "data").ok_or("data must be a map")?;
        for (name, value) in plain {
            let value = value.as_str().or(value.as_null().map(|()| ""));
            let value = value.ok_or_else(|| format!("stringData.{name} must be a string"))?;
            data.insert(name, STANDARD.encode(value).into());
        }
        object.insert("data".to_owned(), data.into());
    }
    Ok(())
}

pub(crate) fn is_aggregated(key: &ObjectKey, object: &Map<String, Value>) -> bool {
    key.is("rbac.authorization.k8s.io", "ClusterRole") && object.get("aggregationRule").is_some_and(Value::is_object)
}

/// Takes out a map of strings, which may be absent or null.
fn take_strings(parent: &mut Map<String, Value>, field: &str) -> Option<Map<String, Value>> {
    let mut map = match parent.remove(field).unwrap_or_default() {
        Value::Null => Map::new(),
        Value::Object(map) => map,
        _ => return None,
    };
    map.values_mut().for_each(stringify);
    Some(map)
}

pub(crate) const HIDDEN: &str = "(hidden)";
/// Known to all, even where a template has no text.
const COMMON: &[&str] =
    &["annotations", "data", "immutable", "labels", "metadata", "name", "roleRef", "rules", "spec", "subjects", "type"];

/// The words in an object that are known to be no secret, for an object that was rendered from a Secret.
///
/// A template can rewrite a value in any way, so looking for the value would miss it. Instead a name is shown only if
/// each of its words is known from somewhere else, such as the template's own text.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PublicWords(BTreeSet<Box<str>>);

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty())
}

impl PublicWords {
    pub(crate) fn new(object: &str, public: &HashSet<&str>) -> Self {
        Self(words(object).filter(|word| public.contains(word)).map(Box::from).collect())
    }

    pub(crate) fn allows(&self, text: &str) -> bool {
        words(text).all(|word| self.0.contains(word) || COMMON.contains(&word))
    }

    pub(crate) fn name(&self, name: &str) -> String {
        if self.allows(name) { name } else { HIDDEN }.to_owned()
    }

    /// For an object of a kind that the cluster serves, which is no secret.
    pub(crate) fn key(&self, key: &ObjectKey) -> ObjectKey {
        let namespace = key.namespace.as_deref().map(|namespace| self.name(namespace));
        ObjectKey { namespace, name: self.name(&key.name), ..key.clone() }
    }

    /// A field's path, up to the first key or item that may be secret.
    pub(crate) fn path(&self, path: &str) -> String {
        let is_index = |step: &str| step.trim_end_matches(['.', '[']).strip_suffix(']').is_some_and(is_number);
        let steps = path.split_inclusive(['.', '[']);
        let shown: String = steps.take_while(|step| is_index(step) || self.allows(step)).collect();
        match shown.strip_suffix(['.', '[']) {
            _ if shown == path => shown,
            Some(parent) => format!("{parent}.{HIDDEN}"),
            None => HIDDEN.to_owned(),
        }
    }
}

/// Only short numbers count, since the API server writes a map's key in brackets too.
fn is_number(text: &str) -> bool {
    text.len() <= 2 && text.bytes().all(|byte| byte.is_ascii_digit())
}

#[cfg(test)]
mod tests {
    use witgate_api::model::FieldRule;

    use super::*;

    fn object(api_version: &str, kind: &str, more: Value) -> Value {
        let mut object = json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "a"}});
        object.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        object
    }

    fn prepared(objects: Vec<Value>) -> Result<Vec<Desired>, Problem> {
        prepare(objects.into_iter().map(|object| (object, 0)), &Upkeep::default(), &Digester::default(), None)
    }

    #[test]
    fn what_was_pasted_from_a_live_object_is_dropped() {
        let metadata =
            json!({"name": "a", "uid": "1", "resourceVersion": "2", "managedFields": [], "labels": {"n": 7}});
        let desired =
            prepared(vec![object("v1", "ResourceQuota", json!({"metadata": metadata, "status": {}}))]).unwrap();
        let metadata = json!({"name": "a", "labels": {"n": "7", MANAGED: "true"}, "annotations": {GENERATED_BY: "t"}});
        assert_eq!(
            desired[0].body("t", Origin::Unknown, None),
            object("v1", "ResourceQuota", json!({"metadata": metadata}))
        );
    }

    #[test]
    fn string_data_is_folded_into_data_and_wins_a_clash() {
        let secret = object("v1", "Secret", json!({"data": {"a": "b2xk"}, "stringData": {"a": "new", "port": 80}}));
        let body = prepared(vec![secret]).unwrap()[0].body("t", Origin::Created, None);
        assert_eq!((&body["data"], body.get("stringData")), (&json!({"a": "bmV3", "port": "ODA="}), None));
    }

    #[test]
    fn namespaces_and_definitions_come_before_what_needs_them() {
        let kinds = [
            ("apps/v1", "Deployment"),
            ("rbac.authorization.k8s.io/v1", "RoleBinding"),
            ("rbac.authorization.k8s.io/v1", "Role"),
            ("apiextensions.k8s.io/v1", "CustomResourceDefinition"),
            ("v1", "Namespace"),
        ];
        let desired = prepared(kinds.map(|(version, kind)| object(version, kind, json!({}))).into()).unwrap();
        assert!(desired.iter().map(|desired| desired.key.kind.as_str()).eq(kinds.iter().rev().map(|(_, kind)| *kind)));
    }

    #[test]
    fn one_object_in_two_versions_is_a_duplicate() {
        let both = ["example.com/v1", "example.com/v2"].map(|version| object(version, "Thing", json!({})));
        assert_eq!(prepared(both.into()).unwrap_err().message, "Thing a: generated twice; give each its own name");
    }

    #[test]
    fn a_new_value_for_a_set_once_field_is_no_change() {
        let path = FieldPath::keys(&["spec", "replicas"]);
        let fields = vec![FieldRule { kind: None, name: None, file: None, path, treatment: Treatment::SetOnce }];
        let digest = |spec| {
            let deployment = object("apps/v1", "Deployment", json!({"spec": spec}));
            let upkeep = Upkeep { fields: fields.clone(), ..Upkeep::default() };
            prepare([(deployment, 0)], &upkeep, &Digester::default(), None).unwrap()[0].digest
        };
        assert_eq!(digest(json!({"replicas": 1})), digest(json!({"replicas": 2})));
        assert_ne!(digest(json!({"replicas": 1})), digest(json!({"paused": true})));
    }

    #[test]
    fn two_set_once_items_of_a_list_do_not_hide_a_change_to_a_third() {
        let treatment = Treatment::SetOnce;
        let rule =
            |path: &str| FieldRule { kind: None, name: None, file: None, path: path.parse().unwrap(), treatment };
        let upkeep = Upkeep { fields: ["steps[0]", "steps[1]"].map(rule).into(), ..Upkeep::default() };
        let digest = |steps: [u8; 3]| {
            let thing = object("example.com/v1", "Thing", json!({"steps": steps}));
            prepare([(thing, 0)], &upkeep, &Digester::default(), None).unwrap()[0].digest
        };
        assert_ne!(digest([1, 2, 3]), digest([1, 2, 9]));
        assert_eq!(digest([1, 2, 3]), digest([8, 9, 3]));
    }

    #[test]
    fn only_what_is_made_of_public_words_is_shown() {
        let public = words("name: {{ team }}-pull, containers: [{name: web, image: {{ value }}}], team a").collect();
        let public_words = PublicWords::new("team-a-pull containers web image hunter2", &public);
        assert_eq!([public_words.name("team-a-pull"), public_words.name("pull-hunter2")], ["team-a-pull", HIDDEN]);
        for (path, shown) in [
            ("spec.containers[name=web].image", "spec.containers[name=web].image"),
            ("spec.containers[0].image", "spec.containers[0].image"),
            ("spec.containers[name=hunter2].image", "spec.containers.(hidden)"),
            ("data.hunter2", "data.(hidden)"),
            ("data[4711]", "data.(hidden)"),
            ("hunter2.data", HIDDEN),
            ("type", "type"),
            ("immutable", "immutable"),
        ] {
            assert_eq!(public_words.path(path), shown);
        }
    }
}
