//! Keeps a copy of one Secret or ConfigMap in each namespace.
//!
//! Whatever is wrong with the original is an error, because an empty result would have the copies deleted. No error
//! quotes a value.

use witgate_sdk::prelude::*;

/// Names the original on each copy.
const COPY_OF: &str = "witgate.dev/copy-of";
/// Each is a credential for this cluster.
const TOKENS: [&str; 2] = ["kubernetes.io/service-account-token", "bootstrap.kubernetes.io/token"];
const NAME: &str = r"^[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?$";

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Parameters {
    /// The kind of the original.
    kind: Kind,
    /// The namespace of the original.
    #[schemars(pattern(r"^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$"))]
    namespace: String,
    /// The name of the original.
    #[schemars(pattern(NAME))]
    name: String,
    /// The name of the copies. By default, that of the original.
    #[schemars(pattern(NAME))]
    copy_name: Option<String>,
    /// The keys to copy. By default, all.
    #[schemars(length(min = 1))]
    keys: Option<Vec<String>>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
enum Kind {
    Secret,
    ConfigMap,
}

template!(
    render,
    About::new("Copies a Secret or a ConfigMap into namespaces")
        .kind("", "Namespace")
        .reads("", "Secret")
        .reads("", "ConfigMap")
);

fn render(subject: &Subject, Parameters { kind, namespace, name, copy_name, keys }: Parameters) -> Result<Vec<Value>> {
    let kind = match kind {
        Kind::Secret => "Secret",
        Kind::ConfigMap => "ConfigMap",
    };
    let source = format!("{namespace}/{name}");
    let original: Option<Value> = subject.cluster().get(Lookup::new("v1", kind).namespace(&namespace), &name)?;
    let mut original =
        original.ok_or_else(|| format!("the {kind} {source} does not exist, so its copies stay as they are"))?;
    if TOKENS.iter().any(|token| original["type"] == *token) {
        return Err(format!("the Secret {source} is a token for this cluster, which is never copied").into());
    }
    let copy_name = copy_name.as_ref().unwrap_or(&name);
    let home = &subject.metadata().namespace;
    if namespace == if home.is_empty() { subject.name() } else { home } && *copy_name == name {
        // If an earlier revision of this template made it, then no longer generating it would delete it.
        return match original["metadata"]["annotations"][COPY_OF] {
            Value::Null => Ok(Vec::new()),
            _ => Err(format!("the {kind} {source} is itself a copy; name the original").into()),
        };
    }

    let metadata = json!({"name": copy_name, "annotations": {COPY_OF: source}});
    let mut copy = json!({"apiVersion": "v1", "kind": kind, "metadata": metadata});
    let is_missing = |key: &&String| ["data", "binaryData"].iter().all(|field| original[field][key].is_null());
    if let Some(key) = keys.iter().flatten().find(is_missing) {
        return Err(format!("the {kind} {source} has no key {key}, so its copies stay as they are").into());
    }
    for field in ["type", "data", "binaryData"] {
        let mut value = original[field].take();
        if let Some((entries, keys)) = value.as_object_mut().zip(keys.as_ref()) {
            entries.retain(|key, _| keys.contains(key));
        }
        if !value.is_null() && value != json!({}) {
            copy[field] = value;
        }
    }
    // Every other type requires certain keys.
    if keys.is_some() && kind == "Secret" {
        copy["type"] = json!("Opaque");
    }
    Ok(vec![copy])
}

#[cfg(test)]
mod tests {
    use witgate_sdk::testing::Case;

    use super::*;

    #[test]
    fn a_copy_has_only_the_chosen_data_and_none_of_the_originals_metadata() {
        let metadata = json!({"name": "tls", "namespace": "platform", "labels": {"a": "b"}, "annotations": {"c": "d"}});
        let data = json!({"ca.crt": "YQ==", "tls.crt": "Yg==", "tls.key": "Yw=="});
        let original = json!({
            "apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": "kubernetes.io/tls", "data": data,
            "immutable": true,
        });
        let case = Case::new(json!({"kind": "Namespace", "metadata": {"name": "team-a"}})).existing(original);
        let parameters = json!({"kind": "Secret", "namespace": "platform", "name": "tls", "keys": ["ca.crt"]});
        let copy = json!({
            "apiVersion": "v1", "kind": "Secret", "metadata": {"name": "tls", "annotations": {COPY_OF: "platform/tls"}},
            "type": "Opaque", "data": {"ca.crt": "YQ=="},
        });
        assert_eq!(case.parameters(parameters).render(render).unwrap(), [copy]);
    }
}
