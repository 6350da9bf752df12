//! GroupConfig and UserConfig, with CRDs standing in for OpenShift's API.

use super::*;

const USERS: &str = "user.openshift.io/v1";

fn openshift_crd(kind: &str, plural: &str) -> Value {
    let mut crd = definition("user.openshift.io", "Cluster");
    crd["metadata"]["name"] = json!(format!("{plural}.user.openshift.io"));
    crd["spec"]["names"] = json!({"kind": kind, "plural": plural});
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"] =
        json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    crd
}

#[tokio::test]
async fn groups_and_users_are_served_once_their_api_is_and_one_identity_must_meet_both_conditions() {
    let site = Site::new("users").await;
    let (cluster, admin) = (&site.cluster, &site.admin);
    let create = async |kind: &str, name: &str, more: Value| {
        served(cluster, USERS, kind).await;
        let object = json!({"apiVersion": USERS, "kind": kind, "metadata": {"name": name}});
        admin.create(merged(object, more)).await.unwrap()
    };
    let templates = |value: &str| {
        let metadata = format!("{{name: '{{{{ .Name }}}}', namespace: {}}}", site.name);
        json!([part(format!("{{apiVersion: v1, kind: ConfigMap, metadata: {metadata}, data: {{value: '{value}'}}}}"))])
    };
    let teams = config("GroupConfig", "teams", json!({"templates": templates(r#"{{ join "+" .Users }}"#)}));
    cluster.not_ready(&apply(cluster, &teams).await, "MissingKind").await;
    for (kind, plural) in [("Group", "groups"), ("User", "users"), ("Identity", "identities")] {
        admin.apply(openshift_crd(kind, plural)).await.unwrap();
    }
    create("Group", "squad", json!({"users": ["u1", "u2"]})).await;
    until_field(admin, ("v1", "ConfigMap", "squad"), "/data/value", json!("u1+u2")).await;

    for (name, is_listed, identities) in [
        ("both", true, [("ldap", "yes"), ("ldap", "yes")]),
        ("unlisted", false, [("web", "no"), ("ldap", "yes")]),
        ("split", true, [("ldap", "no"), ("web", "yes")]),
    ] {
        let names = [0, 1].map(|index| format!("{name}-{index}"));
        let user = create("User", name, json!({"fullName": "Full", "identities": is_listed.then_some(&names)})).await;
        for (identity, (provider, staff)) in names.iter().zip(identities) {
            let user = json!({"name": name, "uid": uid(&user)});
            create("Identity", identity, json!({"providerName": provider, "extra": {"staff": staff}, "user": user}))
                .await;
        }
    }
    create("User", "successor", json!({"identities": ["both-0"]})).await;
    let staff = json!({"matchLabels": {"staff": "yes"}});
    let spec =
        json!({"providerName": "ldap", "identityExtraFieldSelector": staff, "templates": templates("{{ .FullName }}")});
    in_place(cluster, &config("UserConfig", "staff", spec)).await;
    for (name, expected) in [("both", true), ("unlisted", true), ("split", false), ("successor", false)] {
        assert_eq!(site.config_map(name).await.is_some(), expected, "{name}");
    }

    admin.patch(USERS, "Identity", "split-0", json!({"extra": {"staff": "yes"}})).await.unwrap();
    until_field(admin, ("v1", "ConfigMap", "split"), "/data/value", json!("Full")).await;
    admin.delete(USERS, "Identity", "unlisted-1").await.unwrap();
    until_gone(admin, ("v1", "ConfigMap", "unlisted")).await;
}
