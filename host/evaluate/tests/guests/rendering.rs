use serde_json::{Value, json};

use crate::fixture::*;

fn subject() -> Value {
    object("Namespace", "", "a", json!({}))
}

fn returning(objects: &[&Value]) -> Value {
    guest("misbehave-template", json!({"objects": objects}))
}

#[tokio::test]
async fn objects_land_in_the_subjects_namespace() {
    let jinja = "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {{ parameters.year }}";
    let spec = json!({"source": {"jinja": jinja}, "parameters": {"year": 2030}});
    let objects = Fixture::new(&[]).render("t", spec, &subject()).await.unwrap();
    assert_eq!(objects[0]["metadata"], json!({"name": "2030", "namespace": "a"}));
}

#[tokio::test]
async fn only_a_cluster_template_that_says_so_reaches_outside() {
    let fixture = Fixture::new(&[]);
    for (outside, place) in
        [(pod("b"), "is in namespace b"), (object("Namespace", "a", "new", json!({})), "is cluster-scoped")]
    {
        let spec = returning(&[&outside]);
        let refusal = fixture.render("a/t", spec.clone(), &subject()).await.unwrap_err();
        assert!(refusal.contains(place) && refusal.ends_with("in its own namespace only"), "{refusal}");
        let refusal = fixture.render("t", spec.clone(), &subject()).await.unwrap_err();
        assert!(refusal.contains(place) && refusal.contains("spec.allowOtherNamespaces"), "{refusal}");
        let allowed = with(spec, "allowOtherNamespaces", json!(true));
        assert_eq!(fixture.render("t", allowed.clone(), &subject()).await.unwrap().len(), 1);
        assert!(fixture.render("a/t", allowed, &subject()).await.unwrap_err().starts_with("spec.allowOtherNamespaces"));
    }
}

#[tokio::test]
async fn malformed_output_is_refused_by_position() {
    let fixture = Fixture::new(&["rendered-objects=2"]);
    let (good, unplaced, nameless) = (pod("a"), pod(""), json!({"apiVersion": "v1", "kind": "Pod", "metadata": 1}));
    for (objects, refusal) in [
        (vec![&good, &unplaced], "rendered object 2 (Pod web) appears twice"),
        (vec![&good, &nameless], "rendered object 2 has no metadata.name"),
        (vec![&json!([])], "rendered object 1 is not a map with apiVersion, kind and metadata"),
        (vec![&object("Pod", "a", "x/../y", json!({}))], r#"rendered object 1 has the invalid metadata.name "x/../y""#),
        (vec![&good; 3], "the template exceeded the rendered-objects limit of 2"),
    ] {
        assert_eq!(fixture.render("t", returning(&objects), &subject()).await.unwrap_err(), refusal);
    }
}

#[tokio::test]
async fn the_clock_and_randomness_cannot_make_a_render_differ() {
    let (fixture, spec) = (Fixture::new(&[]), guest("misbehave-template", json!({"mode": "report"})));
    let first = fixture.render("t", spec.clone(), &subject()).await.unwrap();
    assert_eq!(first.len(), 1);
    assert_eq!(fixture.render("t", spec, &subject()).await.unwrap(), first);
}

#[tokio::test]
async fn short_output_that_would_fill_the_hosts_memory_is_refused() {
    let (fixture, maps) = (Fixture::new(&["output=16Ki"]), |count| json!(vec![json!({"a": 0}); count]));
    let render =
        async |count| fixture.render("t", returning(&[&with(pod("a"), "spec", maps(count))]), &subject()).await;
    assert_eq!(render(100).await.unwrap().len(), 1);
    assert_eq!(render(1000).await.unwrap_err(), "the template exceeded the output limit of 16Ki");
}
