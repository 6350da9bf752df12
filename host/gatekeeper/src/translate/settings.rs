//! Config, SyncSet and Provider: the kinds that are not policies.

use itertools::iproduct;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use witgate_api::model::{Exclusions, ObjectType, Settings};

use super::{CONFIG_GROUP, EXTERNAL_DATA_GROUP, Faults, SYNC_SET_GROUP, read_spec, refuse};

/// The annotation in which a template lists the kinds that it reads.
const REQUIRES_SYNC: &str = "metadata.gatekeeper.sh/requires-sync-data";
const MOST_CHOICES: usize = 100;

#[derive(Default, Deserialize, JsonSchema)]
#[expect(dead_code, reason = "traces and readiness statistics are accepted, and have no effect")]
pub(crate) struct ConfigSpec {
    sync: Option<SyncSpec>,
    #[serde(default, rename = "match")]
    matches: Vec<Excluded>,
    validation: Option<Value>,
    readiness: Option<Value>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct SyncSpec {
    #[serde(default)]
    sync_only: Vec<Gvk>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
struct Excluded {
    #[schemars(inner(pattern(r"^\*?[-:a-z0-9]*\*?$")))]
    excluded_namespaces: Vec<String>,
    processes: Vec<Process>,
}

#[derive(Deserialize, JsonSchema, PartialEq)]
#[serde(rename_all = "kebab-case")]
enum Process {
    Audit,
    Webhook,
    MutationWebhook,
    Sync,
    #[serde(rename = "*")]
    All,
}

#[derive(Default, Deserialize, JsonSchema)]
pub(crate) struct SyncSetSpec {
    #[serde(default)]
    gvks: Vec<Gvk>,
}

#[derive(Deserialize, JsonSchema)]
pub(crate) struct Gvk {
    #[serde(default)]
    group: String,
    #[schemars(length(min = 1))]
    version: String,
    #[schemars(length(min = 1))]
    kind: String,
}

impl From<Gvk> for ObjectType {
    fn from(Gvk { group, version, kind }: Gvk) -> Self {
        Self { group, version, kind }
    }
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ProviderSpec {
    pub(crate) url: String,
    pub(crate) timeout: Option<u32>,
    #[schemars(length(min = 1))]
    pub(crate) ca_bundle: String,
}

pub fn config(object: &Value) -> Result<Settings, Faults> {
    super::version(object, CONFIG_GROUP)?;
    if object["metadata"]["name"] != "config" {
        return refuse("metadata.name", "must be \"config\"");
    }
    let ConfigSpec { sync, matches, .. } = read_spec::<Option<_>>(object)?.unwrap_or_default();
    let [validation, mutation, audit, unsynced_namespaces] =
        [Process::Webhook, Process::MutationWebhook, Process::Audit, Process::Sync].map(|process| {
            let applies =
                |entry: &&Excluded| entry.processes.iter().any(|listed| *listed == process || *listed == Process::All);
            matches.iter().filter(applies).flat_map(|entry| entry.excluded_namespaces.clone()).collect()
        });
    Ok(Settings {
        synced: sync.into_iter().flat_map(|sync| sync.sync_only).map(ObjectType::from).collect(),
        unsynced_namespaces,
        exclusions: Exclusions { validation, mutation, audit, ..Exclusions::default() },
    })
}

pub(crate) fn sync_set(object: &Value) -> Result<Settings, Faults> {
    super::version(object, SYNC_SET_GROUP)?;
    let SyncSetSpec { gvks } = read_spec::<Option<_>>(object)?.unwrap_or_default();
    Ok(Settings { synced: gvks.into_iter().map(ObjectType::from).collect(), ..Settings::default() })
}

pub(crate) fn provider(object: &Value) -> Result<ProviderSpec, Faults> {
    super::version(object, EXTERNAL_DATA_GROUP)?;
    match read_spec::<Option<ProviderSpec>>(object)? {
        None => refuse("spec", "is required"),
        Some(spec) if !spec.url.starts_with("https://") => refuse("spec.url", "must start with https://"),
        Some(spec) => Ok(spec),
    }
}

/// What a template says that it reads: one type of each list. The annotation is advice, so a malformed one says nothing.
pub fn required_sync(template: &Value) -> Vec<Vec<ObjectType>> {
    #[derive(Deserialize)]
    struct Choice {
        groups: Vec<String>,
        versions: Vec<String>,
        kinds: Vec<String>,
    }
    let text = template["metadata"]["annotations"][REQUIRES_SYNC].as_str().unwrap_or_default();
    // By convention the JSON stands in a second pair of quotes.
    let needs: Vec<Vec<Choice>> = serde_json::from_str(text.trim().trim_matches('"')).unwrap_or_default();
    let types = |choices: &Vec<Choice>| {
        let all = choices.iter().flat_map(|choice| iproduct!(&choice.groups, &choice.versions, &choice.kinds));
        let owned = all.take(MOST_CHOICES).map(|(group, version, kind)| (group.clone(), version.clone(), kind.clone()));
        owned.map(|(group, version, kind)| ObjectType { group, version, kind }).collect()
    };
    needs.iter().take(MOST_CHOICES).map(types).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::translate::tests::assert_refused;

    fn object(group: &str, name: &str, spec: Value) -> Value {
        json!({"apiVersion": format!("{group}/v1alpha1"), "kind": "Any", "metadata": {"name": name}, "spec": spec})
    }

    #[test]
    fn each_process_has_its_own_namespaces_and_those_of_the_star() {
        let entry = |namespace, process| json!({"excludedNamespaces": [namespace], "processes": [process]});
        let entries = [("all-*", "*"), ("a", "audit"), ("w", "webhook"), ("m", "mutation-webhook"), ("s", "sync")];
        let spec = json!({"match": entries.map(|(namespace, process)| entry(namespace, process))});
        let Settings { exclusions: Exclusions { validation, mutation, audit, .. }, unsynced_namespaces, .. } =
            config(&object(CONFIG_GROUP, "config", spec)).unwrap();
        let lists = [validation, mutation, audit, unsynced_namespaces].map(|list| list.join(" "));
        assert_eq!(lists, ["all-* w", "all-* m", "all-* a", "all-* s"]);
    }

    #[test]
    fn a_mistake_is_refused_at_its_field() {
        assert_refused(config(&object(CONFIG_GROUP, "mine", json!({}))), "must be \"config\"");
        let misspelt = json!({"match": [{"processes": ["webhooks"]}]});
        assert_refused(config(&object(CONFIG_GROUP, "config", misspelt)), "spec.match[0].processes[0]");
        let glob = json!({"match": [{"excludedNamespaces": ["a*b"]}]});
        assert_refused(config(&object(CONFIG_GROUP, "config", glob)), "spec.match[0].excludedNamespaces[0]");
        assert_refused(sync_set(&object(SYNC_SET_GROUP, "a", json!({"gvks": [{"kind": "Pod"}]}))), "version");
        let plain = json!({"url": "http://provider", "caBundle": "AA=="});
        assert_refused(provider(&object(EXTERNAL_DATA_GROUP, "a", plain)), "https://");
        assert_refused(provider(&object(EXTERNAL_DATA_GROUP, "a", json!({"url": "https://provider"}))), "caBundle");
    }

    #[test]
    fn the_annotation_is_read_through_its_quotes() {
        let text = "\"[[{\"groups\": [\"a\"], \"versions\": [\"v1\", \"v2\"], \"kinds\": [\"K\"]}]]\"\n";
        let needs = required_sync(&json!({"metadata": {"annotations": {REQUIRES_SYNC: text}}}));
        assert_eq!(needs[0].iter().map(ObjectType::api_version).collect::<Vec<_>>(), ["a/v1", "a/v2"]);
    }
}
