//! Answers that the engine keeps, and their indexes.

use serde_json::{Value, json};
use witgate_fuzz::Random;
use witgate_rego::{Answer, KeptAnswer, Moment, Query};

use crate::engine_with;

const HELPERS: &str = r#"
    all := witgate.list({"apiVersion": "v1", "kind": "Pod"})
    own := input.review
    same(a, b) if a.name == b.name
    host_of(a) := lower(a.host)
    ambiguous(a) := host if some host in a.hosts
"#;
const EQUATIONS: [&str; 11] = [
    "other.host == input.review.host",
    "own.host == other.host",
    "other.hosts[_] == input.review.hosts[_]",
    "host_of(other) == host_of(own)",
    "[other.name, other.host] == [own.name, own.host]",
    "other.host == wanted",
    "other.hosts == own.hosts",
    "other.host == other.name",
    "other[own.name] == own.host",
    "at == own.host",
    r#"other.name == "a""#,
];
const OTHERS: [&str; 7] = [
    "not same(other, own)",
    "other.name != own.name",
    "print(at)",
    "ambiguous(other)",
    "count([1 | other.hosts[_] == wanted]) < 2",
    r#"not witgate.get({"apiVersion": "v1", "kind": "Pod", "name": other.host})"#,
    "other.hosts",
];
const FORMS: [&str; 4] = [
    r#"violation contains {"msg": json.marshal([at, other])} if { wanted := own.hosts[_]; BODY }"#,
    r#"violation contains {"msg": json.marshal(found)} if { wanted := own.hosts[_]; found := [at | BODY] }"#,
    r#"violation contains {"msg": json.marshal(found)} if { some wanted in numbers.range(0, 11); found := [at | BODY] }"#,
    r#"violation contains {"msg": "m"} if first
       first if { wanted := own.host; BODY; print("first", at) }"#,
];

fn query() -> Query {
    Query { api_version: "v1".into(), kind: "Pod".into(), namespace: None, name: None, label_selector: None }
}

/// Requires the same outcome from a kept answer as from one that is passed whole. Gives the number of indexes.
fn compare(rules: &str, objects: &[Value], reviews: &[(Value, Option<usize>)]) -> usize {
    let (mut engine, id) = engine_with(&format!("{HELPERS}\n{rules}"), "{}", "{}");
    let texts: Vec<_> = objects.iter().map(Value::to_string).collect();
    engine.keep(1, texts.clone()).expect("valid JSON");
    for (review, hidden) in reviews {
        engine.set_input(&review.to_string(), Moment::default()).expect("valid JSON");
        let mut objects = texts.clone();
        hidden.map(|at| objects.remove(at));
        let whole = engine.review(id, vec![Answer { query: query(), objects }]);
        let kept = KeptAnswer { query: query(), id: 1, hidden: hidden.map(|at| at as u32) };
        let kept = engine.review_with_kept(id, Vec::new(), vec![kept]);
        assert_eq!(format!("{kept:?}"), format!("{whole:?}"), "{rules}\non {review} without {hidden:?} of {texts:?}");
    }
    let indexes = engine.indexes();
    engine.unload(id);
    assert_eq!(engine.indexes(), 0);
    indexes
}

fn object(random: &mut Random) -> Value {
    let host = |random: &mut Random| {
        random
            .among(&[json!("a"), json!("A"), json!("b"), json!(1), json!(2.0), json!(2), json!(false), json!(["a"])])
            .clone()
    };
    let mut object = json!({"name": random.pick("a b host"), "host": host(random), "hosts": random.several(3, host)});
    object.as_object_mut().expect("an object").remove(random.pick("name host hosts - - - - -"));
    object
}

#[test]
fn an_index_changes_no_result_error_or_log() {
    let mut random = Random::new(witgate_fuzz::seed());
    let mut indexed = 0;
    for _ in 0..400 {
        let mut body = vec![random.pick("other·:=·all[at] some·at,·other·in·all").replace('·', " ")];
        for _ in 0..=random.below(3) {
            let choices = if random.one_in(3) { &OTHERS[..] } else { &EQUATIONS[..] };
            body.push((*random.among(choices)).to_owned());
        }
        let rules = random.among(&FORMS).replace("BODY", &body.join("; "));
        let objects: Vec<_> = (0..12).map(|_| object(&mut random)).collect();
        let review = |_| (object(&mut random), random.one_in(2).then(|| random.below(objects.len())));
        indexed += usize::from(compare(&rules, &objects, &Vec::from_iter((0..10).map(review))) > 0);
    }
    assert!(indexed > 100, "only {indexed} programs had an index");
}

#[test]
fn the_usual_ways_to_look_for_a_twin_have_an_index() {
    let objects = Vec::from_iter((0..6).map(|n| json!({"name": n, "host": format!("h{n}"), "hosts": [n]})));
    let reviews = Vec::from_iter(objects.iter().map(|object| (object.clone(), None)));
    for body in [
        r#"other := witgate.list({"apiVersion": "v1", "kind": "Pod"})[_]; other.host == input.review.host"#,
        "some other in all; not same(other, own); other.hosts[_] == own.hosts[_]",
        "host := input.review.host; count([other | other := all[_]; other.host == host]) > 0",
        "count({other.name | some other in all; host_of(other) == host_of(own)}) > 0",
    ] {
        let rule = format!(r#"violation contains {{"msg": "m"}} if {{ {body} }}"#);
        assert_eq!(compare(&rule, &objects, &reviews), 1, "{body}");
    }
}
