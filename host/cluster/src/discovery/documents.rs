//! Reads the API server's discovery documents. A malformed entry is skipped, and the others are still read.

use std::time::Duration;

use http::{Request, header::ACCEPT};
use kube::{Client, core::discovery::v2::ACCEPT_AGGREGATED_DISCOVERY_V2};
use serde_json::Value;
use witgate_semantics::kubernetes::{items, text};

use super::{GroupVersion, Resource, ServedKind, Subresource};
use crate::request::{failure, within};

/// An aggregated API that is down may never answer.
const TIMEOUT: Duration = Duration::from_secs(10);
const READING_VERBS: [&str; 3] = ["get", "list", "watch"];

/// The API server answers this from its own memory, so no extension server can hold it up.
pub(super) async fn all_versions(client: Client) -> kube::Result<Vec<GroupVersion>> {
    let read = |path| list_in(&client, path, ACCEPT_AGGREGATED_DISCOVERY_V2, "items");
    let (core, others) = tokio::try_join!(read("/api"), read("/apis"))?;
    Ok(items(&core).chain(items(&others)).flat_map(versions_of).collect())
}

/// The kinds of one version, as its own server lists them.
pub(super) async fn one_version(client: &Client, group: &str, version: &str) -> kube::Result<Vec<Resource>> {
    let path = if group.is_empty() { format!("/api/{version}") } else { format!("/apis/{group}/{version}") };
    let listed = match list_in(client, &path, "application/json", "resources").await {
        Err(kube::Error::Api(status)) if status.code == 404 => return Ok(Vec::new()),
        listed => listed?,
    };
    let read = |entry: &Value| resource(group, version, &entry["name"], &entry["kind"], entry["namespaced"] == true);
    Ok(items(&listed).filter_map(read).collect())
}

/// A document without the list says nothing, so it must not read as "no kinds".
async fn list_in(client: &Client, path: &str, accept: &str, field: &str) -> kube::Result<Value> {
    let request = Request::get(path).header(ACCEPT, accept).body(Vec::new()).map_err(kube::Error::HttpError)?;
    let answer = within(TIMEOUT, client.request_text(request)).await?;
    let list = answer.parse::<Value>().ok().and_then(|mut document| Some(document.get_mut(field)?.take()));
    list.filter(|list| list.is_array() || list.is_null())
        .ok_or_else(|| failure(&format!("the answer to {path} is not a discovery document")))
}

fn versions_of(entry: &Value) -> impl Iterator<Item = GroupVersion> {
    let group = text(&entry["metadata"]["name"]);
    items(&entry["versions"]).map(move |listed| {
        let version = text(&listed["version"]);
        let outage =
            (listed["freshness"] == "Stale").then(|| format!("the APIService {version}.{group} does not answer"));
        let mut found =
            GroupVersion { group: group.to_owned(), version: version.to_owned(), outage, ..Default::default() };
        for entry in items(&listed["resources"]) {
            let plural = &entry["resource"];
            let namespaced = entry["scope"] == "Namespaced";
            let subresources = items(&entry["subresources"]);
            if let Some(resource) = resource(group, version, plural, &entry["responseKind"]["kind"], namespaced) {
                let subresources = subresources.filter_map(|entry| subresource(group, entry)).collect();
                let verbs = verbs(entry).map(str::to_owned).collect();
                found.kinds.push(ServedKind { resource, verbs, subresources });
            } else if let Some(plural) = segment(plural) {
                // A metrics adapter lists thousands of read-only subresources, and those never reach admission.
                let writable = subresources.filter(|entry| verbs(entry).any(|verb| !READING_VERBS.contains(&verb)));
                let named = writable.filter_map(|entry| Some((plural.to_owned(), subresource(group, entry)?)));
                found.parentless.extend(named);
            }
        }
        found
    })
}

fn resource(group: &str, version: &str, plural: &Value, kind: &Value, namespaced: bool) -> Option<Resource> {
    Some(Resource::new(group, version, segment(kind)?, segment(plural)?, namespaced))
}

fn subresource(group: &str, entry: &Value) -> Option<Subresource> {
    let kind_group = segment(&entry["responseKind"]["group"]).unwrap_or(group).to_owned();
    let name = segment(&entry["subresource"])?.to_owned();
    Some(Subresource { name, kind_group, kind: segment(&entry["responseKind"]["kind"])?.to_owned() })
}

fn verbs(entry: &Value) -> impl Iterator<Item = &str> {
    items(&entry["verbs"]).filter_map(Value::as_str)
}

/// These names go into paths and webhook rules, where one `*` or `/` would have the API server refuse every rule.
fn segment(name: &Value) -> Option<&str> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
    name.as_str().filter(|name| name.len() <= 253 && !name.trim_matches('.').is_empty() && name.bytes().all(is_plain))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Catalog;

    fn sound_group() -> Value {
        let scale = json!({"subresource": "scale", "responseKind": {"group": "autoscaling", "kind": "Scale"}});
        let resource = json!({
            "resource": "mice", "responseKind": {"kind": "Mouse"}, "scope": "Namespaced", "verbs": ["get"], "subresources": [scale],
        });
        json!({"metadata": {"name": "a.io"}, "versions": [{"version": "v1", "resources": [resource], "freshness": "Current"}]})
    }

    fn pointers(value: &Value, at: &str) -> Vec<String> {
        let fields = value.as_object().into_iter().flatten().map(|(name, inner)| (name.clone(), inner));
        let inner = fields.chain(items(value).enumerate().map(|(index, inner)| (index.to_string(), inner)));
        inner.flat_map(|(name, inner)| pointers(inner, &format!("{at}/{name}"))).chain([at.to_owned()]).collect()
    }

    #[test]
    fn nothing_in_one_group_changes_another_or_gives_a_name_that_a_rule_cannot_hold() {
        let neighbour = sound_group().to_string().replace("a.io", "b.io").parse::<Value>().unwrap();
        let alone = Catalog::new(versions_of(&neighbour));
        assert_eq!(alone.iter().count(), 2);
        for pointer in pointers(&sound_group(), "") {
            for rubbish in [json!(null), json!(7), json!(""), json!("*"), json!("a/b"), json!([null]), json!({})] {
                let mut odd = sound_group();
                *odd.pointer_mut(&pointer).unwrap() = rubbish;
                let catalog = Catalog::new(versions_of(&odd).chain(versions_of(&neighbour)));
                assert_eq!(catalog.kind("b.io", "Mouse"), alone.kind("b.io", "Mouse"), "{odd}");
                let mut names = catalog.iter().flat_map(|served| served.subresource.iter().chain([&served.resource]));
                assert!(names.all(|name| ["mice", "scale"].contains(&&**name)), "{odd}");
            }
        }
    }
}
