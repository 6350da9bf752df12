//! What is taken out of a package, whoever wrote its section.

use witgate_limits::Limit;
use witgate_sandbox::{
    GuestKind, LoadError, digest,
    package::{unpack, without_engine},
};

use crate::{call, limits, review, sandbox, wat_policy};

const CUSTOM: u8 = 0;
const COMPONENT: u8 = 4;

/// As stored by users, so it is spelt out here.
const SOURCE: &str = r#"{"source": {"world": "policy", "language": "rego", "files": [{"name": "p.rego", "text": "package p"}],
    "description": {"summary": "s", "kinds": [{"group": "", "kind": "Pod"}], "parameters_schema": "{}", "mutates": false, "reads": []}}}"#;

fn section(id: u8, contents: &[u8]) -> Vec<u8> {
    let size = (0..5).map(|place| (contents.len() >> (7 * place)) as u8 & 0x7f | if place < 4 { 0x80 } else { 0 });
    [id].into_iter().chain(size).chain(contents.iter().copied()).collect()
}

fn package(nested: &[&[u8]], contents: &str) -> Vec<u8> {
    let nested = nested.iter().flat_map(|component| section(COMPONENT, component));
    let custom = section(CUSTOM, format!("\x12witgate-package-v1{contents}").as_bytes());
    b"\0asm\x0d\0\x01\0".iter().copied().chain(nested).chain(custom).collect()
}

#[test]
fn only_the_named_guest_is_compiled() {
    let guest = wat_policy("", "");
    let file = package(&[b"no compiler would take this", &guest], r#"{"guest": 1}"#);
    let loaded = sandbox(&[]).load(&file).unwrap();
    assert_eq!((loaded.digest(), loaded.guest_size()), (digest(&file).as_str(), guest.len()));
    assert_eq!(review(&loaded, &mut call(), serde_json::json!({})), Ok(Vec::new()));
}

#[test]
fn a_source_is_handed_over_unread_and_counts_as_code() {
    let loaded = sandbox(&[]).load(&package(&[], SOURCE)).unwrap();
    assert_eq!((loaded.kind(), loaded.description().kinds[0].kind.as_str()), (GuestKind::Policy, "Pod"));
    assert_eq!(loaded.description().parameters_schema.as_deref(), Some("{}"));
    assert_eq!(loaded.source().unwrap().files[0].text, "package p");

    let padded = SOURCE.replace("p.rego", &"x".repeat(100_000));
    assert!(sandbox(&[]).load(&package(&[], &padded)).unwrap().code_size() > 100_000);
}

#[test]
fn only_a_source_is_stored_without_the_rest_of_its_file() {
    let (guest, limits) = (wat_policy("", ""), limits(&[]));
    let whole = package(&[&guest], SOURCE);
    assert_eq!(without_engine(&whole), Some(package(&[], SOURCE)));
    assert_eq!(unpack(&package(&[], SOURCE), &limits), unpack(&whole, &limits));
    // The first section counts, for what is stored as for what is shown.
    let two = [package(&[&guest], r#"{"guest": 0}"#), package(&[], SOURCE)[8..].to_vec()].concat();
    for other in [&two[..], &guest, &whole[4..], &[]] {
        assert_eq!(without_engine(other), None);
    }
}

#[test]
fn a_section_that_lies_or_is_too_large_is_refused() {
    let (sandbox, guest) = (sandbox(&["source-size=100", "output=10Ki"]), wat_policy("", ""));
    for (contents, cause) in [
        (r#"{"guest": 2}"#, "names a component that the file does not hold"),
        (r#"{"guest": 1}"#, "names a component that the file does not hold"),
        (r#"{"guest": -1}"#, "is damaged"),
        (&"[".repeat(5000), "is damaged"),
        ("", "is damaged"),
    ] {
        let error = sandbox.load(&package(&[&guest, b"\0asm\x01\0\0\0"], contents)).unwrap_err();
        assert!(matches!(&error, LoadError::Invalid(said) if said.contains(cause)), "{contents}: {error}");
    }
    for (part, larger, limit) in [
        ("package p", "x".repeat(101), Limit::SourceSize),
        ("p.rego", "x".repeat(101), Limit::SourceSize),
        (r#"{"name""#, r#"{"name": "", "text": ""}, "#.repeat(101) + r#"{"name""#, Limit::SourceSize),
        ("Pod", "x".repeat(11 << 10), Limit::Output),
    ] {
        let error = sandbox.load(&package(&[], &SOURCE.replace(part, &larger))).unwrap_err();
        assert!(matches!(&error, LoadError::Breach(breach) if breach.limit == limit), "{error}");
    }
    let twice = package(&[&package(&[&guest], r#"{"guest": 0}"#)], r#"{"guest": 0}"#);
    assert!(matches!(sandbox.load(&twice), Err(LoadError::WrongWorld(_))));
}

#[test]
fn a_package_cut_short_is_none_and_no_changed_byte_panics() {
    let limits = limits(&[]);
    for file in [package(&[b"\0asm\x0d\0\x01\0"], r#"{"guest": 0}"#), package(&[], SOURCE)] {
        for position in 8..file.len() {
            let cut = &file[..position];
            assert_eq!(unpack(cut, &limits), Ok(witgate_sandbox::package::Unpacked::Guest(cut)));
            for byte in [0, 4, 0x7f, 0x80, 0xff] {
                let changed = [cut, &[byte], &file[position + 1..]].concat();
                assert!(matches!(unpack(&changed, &limits), Ok(_) | Err(LoadError::Invalid(_))));
                if let Some(stored) = without_engine(&changed) {
                    assert_eq!(unpack(&stored, &limits), unpack(&changed, &limits));
                }
            }
        }
    }
}
