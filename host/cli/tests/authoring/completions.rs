//! The script of `witgate completions`, in a real bash.

use crate::shell::{bash, console};

#[tokio::test]
async fn bash_completes_verbs_flags_and_their_values() {
    let home = tempfile::tempdir().unwrap();
    let commands = r#"$ source <(witgate completions bash)
        $ tab() { COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _witgate witgate "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[*]}"; }
        $ tab witgate comp
        completions
        $ tab witgate new --re
        --rego
        $ tab witgate decisions -o j
        json"#;
    console(bash(home.path(), None), commands).await;
}
