//! Edits through types that know only part of an object.

use serde::de::DeserializeOwned;
use witgate_sdk::{Quantity, prelude::*, testing::Case};

#[derive(Deserialize, Serialize)]
struct Spec<C> {
    containers: Vec<C>,
    /// Filled in when it is absent, and written even then.
    #[serde(default)]
    priority: i32,
    hostname: Option<String>,
}

#[derive(Default, Deserialize, Serialize)]
struct Named {
    name: String,
    image: String,
    /// Spelt differently when it is written.
    size: Option<Quantity>,
}

#[derive(Deserialize, Serialize)]
struct Nameless {
    image: String,
}

fn container(name: &str, image: &str) -> Value {
    json!({"name": name, "image": image, "size": 0.5, "unknown": {"of": name, "empty": null}})
}

fn spec(containers: &[Value]) -> Value {
    json!({"containers": containers, "hostname": "h", "unknown": [1.0, null]})
}

fn stored() -> [Value; 3] {
    [container("a", "x"), container("b", "y"), container("c", "z")]
}

fn edited<T: Serialize + DeserializeOwned>(edit: impl Fn(&mut T)) -> Result<Value> {
    let job = json!({"kind": "CronJob", "spec": {"jobTemplate": {"spec": {"template": {"spec": spec(&stored())}}}}});
    let mut outcome = Case::new(job).review(|request, _: NoParameters| request.edit_pod_spec(&edit))?;
    Ok(outcome.object["spec"]["jobTemplate"]["spec"]["template"]["spec"].take())
}

fn sidecar() -> Named {
    Named { name: "s".into(), image: "s".into(), size: None }
}

#[test]
fn a_round_trip_changes_nothing() -> Result<()> {
    assert_eq!(edited(|_: &mut Spec<Named>| {})?, spec(&stored()));
    Ok(())
}

#[test]
fn fields_are_set_and_removed_beside_those_that_the_type_lacks() -> Result<()> {
    let case = Case::new(spec(&stored()));
    let edit = |spec: &mut Spec<Named>| (spec.priority, spec.hostname) = (7, None);
    let outcome = case.review(|request, _: NoParameters| request.edit_as(edit))?;
    assert_eq!(outcome.object, json!({"containers": stored(), "priority": 7, "unknown": [1.0, null]}));
    Ok(())
}

#[test]
fn named_items_keep_their_unknown_fields_wherever_they_move() -> Result<()> {
    let moved = edited(|spec: &mut Spec<Named>| {
        spec.containers.remove(1);
        spec.containers.reverse();
        spec.containers.iter_mut().for_each(|container| container.image = "new".into());
        spec.containers.insert(0, sidecar());
    })?;
    assert_eq!(moved, spec(&[json!({"name": "s", "image": "s"}), container("c", "new"), container("a", "new")]));

    let mut renamed = stored();
    renamed[1]["name"] = json!("other");
    assert_eq!(edited(|spec: &mut Spec<Named>| spec.containers[1].name = "other".into())?, spec(&renamed));
    Ok(())
}

#[test]
fn nameless_items_are_known_by_their_place_or_their_content() -> Result<()> {
    let all = edited(|spec: &mut Spec<Nameless>| spec.containers.iter_mut().for_each(|it| it.image = "z".into()))?;
    assert_eq!(all, spec(&["a", "b", "c"].map(|name| container(name, "z"))));

    let [a, b, c] = stored();
    let fewer = edited(|spec: &mut Spec<Nameless>| spec.containers.retain(|it| it.image != "x"))?;
    assert_eq!(fewer, spec(&[b.clone(), c.clone()]));
    let more = edited(|spec: &mut Spec<Nameless>| spec.containers.insert(0, Nameless { image: "s".into() }))?;
    assert_eq!(more, spec(&[json!({"image": "s"}), a, b, c]));
    Ok(())
}

#[test]
fn an_edit_that_could_give_unknown_fields_to_the_wrong_item_is_an_error() {
    let replaced = edited(|spec: &mut Spec<Named>| spec.containers[0] = sidecar());
    let shifted = edited(|spec: &mut Spec<Nameless>| {
        spec.containers.remove(0);
        spec.containers.push(Nameless { image: "s".into() });
    });
    for error in [replaced, shifted].map(|result| result.unwrap_err().to_string()) {
        assert!(error.starts_with("cannot edit the Pod spec: the items of `containers` have fields"), "{error}");
    }
}

#[test]
fn items_that_share_a_name_never_swap_their_unknown_fields() -> Result<()> {
    let mount = |image: &str, path: &str| json!({"name": "data", "image": image, "subPath": path});
    let edited = |edit: fn(&mut Vec<Named>)| {
        let case = Case::new(json!({"containers": [mount("x", "public"), mount("y", "private")]}));
        let outcome = case
            .review(|request, _: NoParameters| request.edit_as(|spec: &mut Spec<Named>| edit(&mut spec.containers)));
        outcome.map(|mut outcome| outcome.object["containers"].take())
    };
    let both = edited(|items| items.iter_mut().for_each(|item| item.image.push('2')))?;
    assert_eq!(both, json!([mount("x2", "public"), mount("y2", "private")]));
    assert_eq!(edited(|items| drop(items.remove(0)))?, json!([mount("y", "private")]));
    let dropped_and_edited = edited(|items| {
        items.remove(0);
        items[0].image.push('2');
    });
    assert!(dropped_and_edited.unwrap_err().to_string().contains("unclear which item is which"));
    Ok(())
}

#[test]
fn a_type_that_loses_nothing_may_do_anything() -> Result<()> {
    let [_, b, c] = stored();
    let replaced = edited(|spec: &mut Value| spec["containers"][0] = json!({"name": "s"}))?;
    assert_eq!(replaced, spec(&[json!({"name": "s"}), b, c]));
    Ok(())
}

#[test]
fn a_set_in_another_order_keeps_each_items_own_fields() -> Result<()> {
    #[derive(Deserialize, Serialize, PartialEq, Eq, PartialOrd, Ord)]
    struct Item {
        name: String,
    }
    type Sets = std::collections::BTreeMap<String, std::collections::BTreeSet<Item>>;
    let case = Case::new(json!({"items": [{"name": "b", "own": 2}, {"name": "a", "own": 1}]}));
    let edit = |sets: &mut Sets| sets.values_mut().for_each(|set| set.retain(|item| item.name == "b"));
    let outcome = case.review(|request, _: NoParameters| request.edit_as(edit))?;
    assert_eq!(outcome.object, json!({"items": [{"name": "b", "own": 2}]}));
    Ok(())
}

#[test]
fn an_object_without_a_pod_spec_is_left_alone() -> Result<()> {
    let service = json!({"kind": "Service", "spec": {"ports": []}});
    let edit = |request: &Request, _: NoParameters| request.edit_pod_spec(|spec: &mut Value| spec["a"] = json!(1));
    assert_eq!(Case::new(service.clone()).review(edit)?.object, service);
    Ok(())
}
