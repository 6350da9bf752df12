use super::*;
use crate::ObjectKey;

fn holder(owner: &str) -> Holder {
    Holder { owner: owner.into(), subject: ObjectKey::of(&Value::Null).into() }
}

/// An object, and what each of some templates has put in it.
struct Shared {
    object: Value,
    edits: Vec<(Holder, Vec<Edit>)>,
}

impl Shared {
    fn set(&mut self, owner: &str, wanted: &Value) -> Vec<(FieldPath, Holder)> {
        let holder = holder(owner);
        let earlier = self.edits.extract_if(.., |(other, _)| *other == holder).next().map(|(_, edits)| edits);
        let others: Vec<_> =
            self.edits.iter().flat_map(|(other, edits)| edits.iter().map(move |edit| (other, edit))).collect();
        let mut revised = revise(&self.object, wanted, &holder, &earlier.unwrap_or_default(), &others);
        self.object = revised.object.clone();
        revised.note_answer(&self.object);
        self.edits.push((holder, revised.edits));
        revised.conflicts
    }
}

#[test]
fn items_join_the_others_and_leave_alone() {
    let theirs = json!({"tolerations": [{"key": "a"}], "containers": [{"name": "web", "image": "web"}]});
    let mut shared = Shared { object: json!({"spec": theirs}), edits: Vec::new() };
    let ours = json!({"tolerations": [{"key": "a"}, {"key": "b"}], "containers": [{"name": "web", "tty": true}]});
    shared.set("Kind/one", &json!({"spec": ours}));
    assert_eq!(shared.object["spec"]["containers"], json!([{"name": "web", "image": "web", "tty": true}]));
    shared.object["spec"]["tolerations"].as_array_mut().unwrap().push(json!({"key": "later"}));
    shared.set("Kind/one", &Value::Null);
    assert_eq!(shared.object["spec"]["tolerations"], json!([{"key": "a"}, {"key": "later"}]));
    assert_eq!(shared.object["spec"]["containers"], theirs["containers"]);
}

#[test]
fn words_stay_together_and_a_port_or_a_limit_is_told_from_its_neighbours() {
    let (tcp, udp) = (json!({"containerPort": 53, "protocol": "TCP"}), json!({"containerPort": 53, "protocol": "UDP"}));
    let theirs = json!({"args": ["--workers", "2"], "ports": [tcp]});
    let mut shared = Shared { object: theirs.clone(), edits: Vec::new() };
    let limits = json!([{"type": "Container", "max": {"cpu": "1"}}]);
    let ours = json!({"args": ["--v", 2], "ports": [udp], "limits": limits});
    shared.set("Kind/one", &ours);
    shared.object["limits"][0]["max"]["cpu"] = json!("9");
    shared.set("Kind/one", &ours);
    assert_eq!(shared.object, json!({"args": ["--workers", "2", "--v", "2"], "ports": [tcp, udp], "limits": limits}));
    shared.set("Kind/one", &Value::Null);
    assert_eq!(shared.object, theirs);
}

#[test]
fn a_value_that_was_there_stays_though_it_has_been_repaired() {
    let mut shared = Shared { object: json!({"a": "b"}), edits: Vec::new() };
    shared.set("Kind/one", &json!({"a": "b"}));
    shared.object["a"] = json!("edited");
    shared.set("Kind/one", &json!({"a": "b"}));
    shared.set("Kind/one", &Value::Null);
    assert_eq!(shared.object["a"], "b");
}

#[test]
fn the_first_keeps_a_field_but_a_tenant_yields_to_the_cluster() {
    let mut shared = Shared { object: json!({"size": 0}), edits: Vec::new() };
    assert_eq!(shared.set("Kind/team/tenant", &json!({"size": 1})), []);
    assert_eq!(shared.set("Kind/first", &json!({"size": 2})), []);
    for loser in ["Kind/second", "Kind/team/tenant"] {
        assert_eq!(shared.set(loser, &json!({"size": 3})), [(FieldPath::keys(&["size"]), holder("Kind/first"))]);
    }
    assert_eq!(shared.object["size"], 2);
    shared.set("Kind/team/tenant", &json!({"size": 2}));
    shared.set("Kind/first", &Value::Null);
    assert_eq!(shared.object["size"], 0);
}

#[test]
fn whatever_templates_set_and_in_whatever_order_they_let_go_the_object_ends_as_it_was() {
    let object = |random: &mut witgate_fuzz::Random| {
        let mut object = json!({"metadata": {}});
        for _ in 0..random.below(5) {
            let (name, value) = (random.pick("a b c"), random.below(2));
            let mut add = |list: &str, item: Value| {
                let mut items = object["spec"][list].as_array().cloned().unwrap_or_default();
                items.retain(|other| other["name"] != name && *other != item);
                object["spec"][list] = items.into_iter().chain([item]).collect();
            };
            match random.below(3) {
                0 => add("named", json!({"name": name, "value": value})),
                1 => add("plain", json!({"key": name, "value": value})),
                _ => object["metadata"]["labels"][name] = json!(value),
            }
        }
        object
    };
    let mut random = witgate_fuzz::Random::new(witgate_fuzz::seed());
    for _ in 0..2_000 {
        let (original, owners) = (object(&mut random), ["Kind/a", "Kind/b", "Kind/c"]);
        let mut shared = Shared { object: original.clone(), edits: Vec::new() };
        for _ in 0..6 {
            let (owner, wanted) = (*random.among(&owners), object(&mut random));
            shared.set(owner, &wanted);
            let settled = shared.object.clone();
            shared.set(owner, &wanted);
            assert_eq!(shared.object, settled);
        }
        owners.iter().cycle().skip(random.below(3)).take(3).for_each(|owner| drop(shared.set(owner, &Value::Null)));
        assert_eq!(shared.object, original);
    }
}
