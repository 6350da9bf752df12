//! Damaged locations of mutators.

use witgate_api::model::Child;
use witgate_fuzz::run;

use super::location;

const PATH: &str = r#". . [ ] : * ' " \ · = / $ ~0 ~1 a name 0 80 -1 99999999999999999999 é"#;

#[test]
fn a_location_means_the_same_with_every_name_quoted() {
    let samples = [r#"spec.containers[name: *].env[name: "A.B"].value"#, "a.'b\\'c'[port: 80]"];
    let quote = |name: &str| format!("'{}'", name.replace('\\', r"\\").replace('\'', r"\'"));
    run(
        "mutators' locations",
        3_000,
        |random| random.edited(&samples, PATH),
        |text: &String| {
            let Ok(steps) = location::parse(text) else { return false };
            let write = |step: &Child| match step {
                Child::Field(name) => format!(".{}", quote(name)),
                Child::Item { key, value: None } => format!("[{}: *]", quote(key)),
                Child::Item { key, value: Some(value) } => {
                    format!("[{}: {}]", quote(key), value.as_str().map_or(value.to_string(), quote))
                }
            };
            assert_eq!(location::parse(&steps.iter().map(write).collect::<String>()[1..]), Ok(steps));
            true
        },
    );
}
