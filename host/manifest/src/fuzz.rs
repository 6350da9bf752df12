//! Damaged files.

use witgate_api::format::Formats;

use crate::{File, to_yaml_stream};

const SAMPLES: [&str; 4] = [
    "apiVersion: v1\nkind: Pod\nmetadata:\n  name: é日\n  labels: {a: 1, a: 2}\n---\n# none\n---\napiVersion: v1\nkind: PodList\nitems:\n- metadata: {name: b}\n",
    "apiVersion: witgate.dev/v1alpha1\nkind: WasmPolicy\nmetadata: {name: a}\nspec:\n  parameters: &p {a.b: [{c: 1}]}\n  match: {labelSelector: {matchLabels: {a: b}}}\n  source:\n    rego: |\n\n      package é\n\tx\n",
    "kind: List\nitems:\n- &pod {apiVersion: v1, kind: Pod, spec: {a: [1]}}\n- {<<: *pod, kind: Service}\n- kind: List\n  items: [*pod]\n",
    "{\"apiVersion\": \"v1\", \"kind\": \"Pod\", \"spec\": {\"😀\": \"\\n\"}}\n[{\"apiVersion\": \"a/v1\", \"kind\": \"B\"}]",
];
const PIECES: &str =
    "\n \n·· \r \r\n \t \n---\n :· -· [ ] { } , # *pod ~ List items kind metadata match \"\" 1 日 \u{301} \u{200b}";

#[test]
fn a_file_gives_objects_that_can_be_written_and_placed_or_a_fault_that_can_be_shown() {
    witgate_fuzz::run(
        "manifests",
        2_000,
        |random| random.edited(&SAMPLES, PIECES),
        |text: &String| {
            let found = match File::from_text("in", text).manifests(&Formats::default()) {
                Ok(found) => found,
                Err(error) => {
                    assert!(error.to_string().starts_with("in:"), "{error}");
                    return false;
                }
            };
            let in_source = |site: &crate::Site| site.error_in_text("spec.source.rego", (3, 40), "bad");
            let placed = found
                .objects
                .iter()
                .flat_map(|object| [object.site.error("spec.a.b[0].c", "bad"), in_source(&object.site)]);
            assert!(placed.chain(found.warnings).all(|error| error.to_string().starts_with("in:")));
            let values = || found.objects.iter().map(|object| &*object.value);
            let again = File::from_text("out", to_yaml_stream(values())).manifests(&Formats::default()).unwrap();
            assert!(again.objects.iter().map(|object| &*object.value).eq(values()));
            true
        },
    );
}
