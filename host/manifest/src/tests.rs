use std::{fs, path::PathBuf};

use serde_json::json;
use tempfile::TempDir;
use witgate_api::{resources::WasmPolicy, schema::decode_resource};

use super::*;

const CLEAN: &str = "\
apiVersion: v1
kind: ConfigMap
metadata: {name: é}
data:
  script: |
    one
    two
---
apiVersion: v1
kind: ConfigMap
metadata: {name: b}
";

fn folder(files: &[(&str, &[u8])]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, content) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    folder
}

fn values(files: &[(&str, &[u8])]) -> Result<Vec<Value>, Error> {
    let found = read(&[folder(files).path()], &Formats::default(), &Limits::default())?;
    Ok(found.objects.iter().map(|object| Value::clone(&object.value)).collect())
}

fn parse(text: &str) -> Result<Manifests, Error> {
    File::from_text("in.yaml", text).manifests(&Formats::default())
}

#[test]
fn every_ordinary_form_gives_the_clean_files_objects() {
    let clean = values(&[("a.yaml", CLEAN.as_bytes())]).unwrap();
    assert_eq!(clean[0]["data"]["script"], "one\ntwo\n");
    let windows = format!("\u{feff}{}", CLEAN.replace('\n', "\r\n"));
    let untyped = json!([{"metadata": {"name": "é"}, "data": clean[0]["data"]}, {"metadata": {"name": "b"}}]);
    let merged = "kind: List\nbase: &base {apiVersion: v1, kind: ConfigMap}\nitems:\n\
        - {<<: *base, metadata: {name: é}, data: {script: \"one\\ntwo\\n\"}}\n- {<<: *base, metadata: {name: b}}\n";
    let forms = [
        windows.clone().into_bytes(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        format!("# title\n---\n---\n# nothing\n--- # first\n{CLEAN}...\n---\n").into_bytes(),
        merged.into(),
        CLEAN.replace("---\n", "---\n\u{feff}").into_bytes(),
        json!({"apiVersion": "v1", "kind": "Bundle", "items": clean}).to_string().into_bytes(),
        json!({"apiVersion": "v1", "kind": "List", "items": clean}).to_string().into_bytes(),
        json!({"apiVersion": "v1", "kind": "ConfigMapList", "items": untyped}).to_string().into_bytes(),
        json!(clean).to_string().into_bytes(),
        format!("{:#}\n{}", clean[0], clean[1]).into_bytes(),
        to_yaml_stream(&clean).into_bytes(),
    ];
    for form in forms {
        assert_eq!(values(&[("sub dir/A B.YAML", &form)]).unwrap(), clean, "{}", String::from_utf8_lossy(&form));
    }
}

#[test]
fn a_directory_is_read_in_order_with_each_file_once() {
    let object = |name: &str| json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}}).to_string();
    let (a, b, junk) = (object("a"), object("b"), b"{".as_slice());
    let files = [
        ("z/b.json", b.as_bytes()),
        ("..data/a.yml", a.as_bytes()),
        ("README.md", junk),
        ("._a.yml", junk),
        (".git/x.json", junk),
        ("target/CACHEDIR.TAG", junk),
        ("target/x.json", junk),
        ("m.wasm", junk),
    ];
    let folder = folder(&files);
    for (target, link) in [("..data/a.yml", "a.yml"), (".", "loop"), ("absent", "dangling")] {
        std::os::unix::fs::symlink(target, folder.path().join(link)).unwrap();
    }
    let found =
        read(&[folder.path(), &folder.path().join("z/b.json")], &Formats::default(), &Limits::default()).unwrap();
    assert_eq!(found.objects.iter().map(Manifest::name).collect::<Vec<_>>(), ["a", "b"]);
    assert_eq!(found.components[0].read_component(&Limits::default()).unwrap(), junk);
}

#[test]
fn a_misspelt_field_is_shown_at_its_line_with_a_caret() {
    let text = "\
kind: List
items:
- {apiVersion: v1, kind: Pod}
- apiVersion: witgate.dev/v1alpha1
  kind: WasmPolicy
  spec:
    source: {module: m}
    match:
      namespace: [a]
";
    let policy = parse(text).unwrap().objects.remove(1);
    let faults = decode_resource::<WasmPolicy>(Value::clone(&policy.value)).unwrap_err();
    let shown = policy.site.invalid(faults).to_string();
    let expected = "\
in.yaml:9:7: spec.match.namespace: unknown field; did you mean \"namespaces\"?
  |
9 |       namespace: [a]
  |       ^";
    assert_eq!(shown, expected);
}

#[test]
fn a_position_in_source_text_becomes_one_in_the_file() {
    let object = parse(CLEAN).unwrap().objects.remove(0);
    assert_eq!(object.site.error_in_text("data.script", (2, 3), "bad").brief(), "in.yaml:7:7: bad");
}

#[test]
fn a_key_with_dots_is_found() {
    let object =
        parse("apiVersion: v1\nkind: A\nspec:\n  a: {b: 1}\n  a.b/c:\n  - x\n  - z: 1").unwrap().objects.remove(0);
    assert_eq!(object.site.error("spec.a.b/c[1].z", "bad").brief(), "in.yaml:7:5: bad");
}

#[test]
fn a_duplicate_key_is_an_error_in_a_policy_and_a_warning_elsewhere() {
    let text = |group: &str, kind: &str| format!("apiVersion: {group}/v1alpha1\nkind: {kind}\nspec:\n  a: 1\n  a: 2\n");
    let refusal = parse(&text("witgate.dev", "WasmPolicy")).unwrap_err();
    assert_eq!(refusal.brief(), "in.yaml:5:3: duplicate key \"a\"");
    let found = parse(&text("apps", "A")).unwrap();
    assert_eq!(found.objects[0].value["spec"]["a"], 2);
    assert_eq!(found.warnings[0].brief(), "in.yaml:5:3: duplicate key \"a\"");
}

#[test]
fn what_is_not_an_object_is_refused_with_its_place() {
    let pod = "apiVersion: v1\nkind: Pod\n";
    let cases = [
        (format!("{pod}---\nhello"), "4:1: expected a Kubernetes object"),
        (format!("{pod}---\nreplicas: 1"), "4:1: kind: every"),
        ("kind: Pod".to_owned(), "1:1: apiVersion: every"),
        ("kind: Pod.".to_owned(), "1:1: kind: \"Pod.\" may not hold '.'"),
        ("kind: List\nitem: []".to_owned(), "1:1: items: expected a list"),
        (format!("{pod}metadata: {{namespace: 1}}"), "3:12: metadata.namespace: expected a string"),
        (format!("{pod}metadata: {{}}\n").repeat(2), "4:1: duplicate key \"apiVersion\": a second object starts here"),
        (format!("{pod}spec: a: b"), "in.yaml:3:"),
        (format!("{pod}spec: {}", "[".repeat(100_000)), "nested deeper"),
    ];
    for (text, reason) in cases {
        let shown = parse(&text).unwrap_err().to_string();
        assert!(shown.contains(reason) && shown.len() < 1_000, "{reason}: {shown}");
    }
    let latin = values(&[("a.yaml", b"kind: Pod\nname: caf\xe9")]).unwrap_err().brief();
    assert!(latin.ends_with("a.yaml:2:10: this is not valid UTF-8; save the file as UTF-8"), "{latin}");
}

#[test]
fn a_file_past_the_size_limit_is_refused() {
    let folder = folder(&[("a.yaml", CLEAN.as_bytes())]);
    let limited = |bytes: usize| Limits { file_size: witgate_limits::Bytes(bytes), ..Limits::default() };
    assert!(read(&[folder.path()], &Formats::default(), &limited(CLEAN.len())).is_ok());
    let error = read(&[folder.path()], &Formats::default(), &limited(CLEAN.len() - 1)).unwrap_err();
    assert!(error.to_string().contains("a.yaml: exceeded the file-size limit"), "{error}");
    let endless = File::read("pipe".into(), PathBuf::new(), std::io::repeat(b' '), None, &limited(1 << 10));
    assert!(endless.is_err_and(|error| error.to_string().contains("file-size limit")));
}

#[test]
fn a_path_inside_a_file_stays_within_the_project() {
    let clean = CLEAN.as_bytes();
    let folder = folder(&[("project/tests/a.yaml", clean), ("project/b.yml", clean), ("private.yaml", clean)]);
    let (project, private) = (folder.path().join("project"), folder.path().join("private.yaml"));
    std::os::unix::fs::symlink(&private, project.join("tests/link")).unwrap();
    let limits = Limits::default();
    let site = |named: &Path| read(&[named], &Formats::default(), &limits).unwrap().objects.pop().unwrap().site;
    let open = |site: &Site, path: &Path| site.open("kind", path, &limits).map(drop).map_err(|error| error.brief());

    assert_eq!(open(&site(&project), Path::new("../b.yml")), Ok(()));
    for path in [Path::new("../../private.yaml"), Path::new("link"), &private] {
        assert!(open(&site(&project), path).unwrap_err().contains("it leads outside"), "{path:?}");
    }
    let alone = site(&project.join("tests/a.yaml"));
    assert!(open(&alone, Path::new("../b.yml")).unwrap_err().contains("it leads outside"));
    fs::create_dir(project.join(".git")).unwrap();
    assert_eq!(open(&alone, Path::new("../b.yml")), Ok(()));
    assert!(open(&alone, Path::new("absent.yaml")).unwrap_err().contains(":10:1: cannot read \"absent.yaml\""));
}

#[test]
fn a_source_file_has_the_same_text_however_it_was_saved() {
    let saved: Vec<u8> = "\u{feff}a\r\né\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let folder = folder(&[("a.rego", &saved)]);
    assert_eq!(File::open(&folder.path().join("a.rego"), &Limits::default()).unwrap().text(), "a\né\n");
}

/// One item on each line from the second on. They weigh enough for the later ones to be taken out of their list.
fn long_list(start: &str, item: impl Fn(usize) -> String, end: &str) -> String {
    format!("{start}[\n{}]{end}", (0..5_000).map(item).collect::<Vec<_>>().join(",\n"))
}

fn long_pod(index: usize) -> String {
    let spec = r#"{"a.b": [1, {"c": 0.1}], "d": {"$serde_json::private::RawValue": "{"}}"#;
    let spec = if index.is_multiple_of(2) { spec } else { "{}" };
    format!(r#"{{"apiVersion": "v1", "kind": "Pod", "metadata": {{"name": "p{index}"}}, "spec": {spec}}}"#)
}

#[test]
fn a_long_list_gives_the_objects_and_the_places_of_a_short_one() {
    let untyped = |index| long_pod(index).replace(r#""apiVersion": "v1", "kind": "Pod", "#, "");
    let typed = r#", "kind": "PodList", "apiVersion": "v1"}"#;
    let forms = [
        long_list("", long_pod, ""),
        long_list(r#"{"items": "#, long_pod, r#", "kind": "List"}"#),
        long_list(r#"{"items": "#, long_pod, r#", "kind": "Bundle", "apiVersion": "v1"}"#),
        long_list(r#"{"items": "#, untyped, typed),
        long_list("items: ", |index| format!("  &a{index} {}", long_pod(index)), "\nkind: List"),
    ];
    for text in forms {
        let mut taken_out = 0;
        witgate_yaml::parse_each(&text, |document| taken_out += document.items.len()).unwrap();
        let objects = parse(&text).unwrap().objects;
        assert!(taken_out > 1_000 && objects.len() == 5_000, "{taken_out}, {}", objects.len());
        for (index, (object, line)) in objects.iter().zip(text.lines().skip(1)).enumerate().step_by(98) {
            assert_eq!(*object.value, witgate_yaml::parse(&long_pod(index)).unwrap()[0].value);
            let column = line.find(r#""c""#).unwrap() + 1;
            let expected = format!("in.yaml:{}:{column}: bad", index + 2);
            assert_eq!(object.site.error("spec.a.b[1].c", "bad").brief(), expected);
        }
    }
}

#[test]
fn a_long_list_has_its_faults_placed_and_may_be_replaced() {
    let item = |index| if index == 4_999 { r#"{"kind": "Pod"}"#.to_owned() } else { long_pod(index) };
    let fault = parse(&long_list(r#"{"kind": "List", "items": "#, item, "}")).unwrap_err().brief();
    assert!(fault.starts_with("in.yaml:5001:1: apiVersion: every"), "{fault}");
    for last in ["[]", "null"] {
        let text = long_list(r#"{"kind": "List", "items": "#, long_pod, &format!(r#", "items": {last}}}"#));
        assert!(parse(&text).unwrap().objects.is_empty());
    }
}

/// Items of a list that takes more than 256 MiB as a tree.
fn small_maps() -> String {
    r#"{"a":1},"#.repeat(320_000)
}

#[test]
fn a_large_object_has_the_text_and_the_warnings_of_a_small_one() {
    let json = r#"{"z": 1, "spec": {"y": 1, "x": [[MAPS{"b": 1.0, "a": "é\n"}], 2], "y": 2, "\"": {}}, "kind": "A",
        "apiVersion": "v1", "metadata": {"name": "a"}, "z": 1e3, "items": [{}]}"#;
    let yaml = "base: &base {m: 010, x: no}\nkind: A\nmetadata: &names {name: a}\nspec:\n  m: 1\n  <<: {n: 1}\n  \
        x: [MAPS&last {<<: *base}, *last]\n  n: 2\n  <<: [{o: *names}, {o: 1, m: 2}]\n  n: 3\napiVersion: v1\n";
    let untyped = r#"{"items": [{}, {"spec": [MAPS1]}, {}], "kind": "AList", "apiVersion": "v1"}"#;
    for (text, large) in [(json, 0), (yaml, 0), (untyped, 1)] {
        let [small, found] = [r#"{"a":1},"#, &small_maps()].map(|maps| parse(&text.replace("MAPS", maps)).unwrap());
        assert_eq!(found.objects.len(), small.objects.len());
        for (index, (object, small)) in found.objects.iter().zip(&small.objects).enumerate() {
            assert_eq!(object.value.is_large(), index == large);
            assert!(object.value.json() == small.value.json().replace(r#"{"a":1},"#, &small_maps()), "{text}");
            assert_eq!(object.value.head(), small.value.head());
        }
        let causes = |found: &Manifests| -> Vec<_> {
            found.warnings.iter().flat_map(Error::places).map(|(_, line, cause)| format!("{line} {cause}")).collect()
        };
        assert_eq!(causes(&found), causes(&small));
    }
}

#[test]
fn a_large_object_that_is_needed_as_a_tree_is_refused_at_its_start() {
    for (fields, step) in [
        (r#""kind": "A", "items": [MAPS1]"#, ""),
        (r#""kind": "A", "metadata": {"a": [MAPS1]}"#, ""),
        (r#""kind": "A", "spec": &all [MAPS1]"#, ""),
        (r#""kind": "Namespace", "spec": [MAPS1]"#, "too large to read as a Namespace: "),
    ] {
        let text = format!("\n {{\"apiVersion\": \"v1\", {}}}", fields.replace("MAPS", &small_maps()));
        let cause = "this object takes more memory than the limit of 256 MiB for one object; split it";
        assert_eq!(parse(&text).unwrap_err().brief(), format!("in.yaml:2:2: {step}{cause}"));
    }
}
