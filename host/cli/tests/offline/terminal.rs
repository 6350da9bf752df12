//! Colour, carets and progress, on a pseudo-terminal that util-linux's `script` provides.

use std::process::{Command, Stdio};

use regex::Regex;

use crate::{
    project::{Project, manifest, pod, run_in},
    reports::{echo_policy, saying},
};

const RED: &str = "\x1b[1m\x1b[31m";

/// What the terminal is sent while a shell runs `line`.
fn on_terminal(project: &Project, line: &str) -> String {
    let mut script = Command::new("script");
    script.args(["-qec", &format!("stty rows 40 cols 100; {line}"), "/dev/null"]);
    script.env("W", env!("CARGO_BIN_EXE_witgate")).env("SHELL", "/bin/sh").env("TERM", "xterm");
    script.env_remove("NO_COLOR").env_remove("CLICOLOR").env_remove("CLICOLOR_FORCE");
    run_in(&project.path(""), &mut script, "").out.replace("\r\n", "\n")
}

fn uncoloured(text: &str) -> String {
    Regex::new("\x1b\\[(0|1|3[1-4])m").unwrap().replace_all(text, "").into_owned()
}

#[test]
fn results_and_faults_get_colour_and_carets_only_on_a_terminal() {
    let project = Project::of(&[&echo_policy("deny"), &saying("web", "no")]).file("broken.yml", "kind: [");
    let shown = on_terminal(&project, "$W test -f all.yaml 2>/dev/null");
    assert!(shown.starts_with(&format!("{RED}v1/Pod web")), "{shown:?}");
    let line = "v1/Pod web: [\"deny\"] Message: \"no\" (deny)\n";
    let excerpt = Regex::new(r" --> all.yaml:10:12\n +\|\n10 \| metadata: \{name: web.*\n +\| {12}\^\n$").unwrap();
    assert!(excerpt.is_match(uncoloured(&shown).strip_prefix(line).unwrap()), "{shown}");
    assert_eq!(on_terminal(&project, "NO_COLOR=1 $W test -f all.yaml 2>/dev/null"), line);
    assert_eq!(on_terminal(&project, "$W test -f all.yaml 2>/dev/null | cat"), line);

    let (fault, piped) = (on_terminal(&project, "$W test -f broken.yml"), project.run("test -f broken.yml").err);
    assert!(fault.starts_with(&format!("{RED}error:")) && fault.matches(RED).count() == 2, "{fault:?}");
    assert_eq!(uncoloured(&fault), piped);
    assert_eq!(on_terminal(&project, "NO_COLOR=1 $W test -f broken.yml"), piped);
}

#[test]
fn a_guests_text_cannot_steer_the_terminal() {
    let text = "\x1b[2J\x1b]0;title\x07\r\x08\u{9b}2J";
    let suite = "{apiVersion: test.gatekeeper.sh/v1alpha1, kind: Suite, tests: [{name: \"\\e[2J\", policy: all.yaml, \
        cases: [{object: pod.yaml, assertions: [{violations: no}]}]}]}";
    let jinja = "  source: {jinja: '{{ subject.metadata.annotations.say }}: ['}\n  forEach: {kind: Pod}";
    let project =
        Project::of(&[&echo_policy("deny")]).file("pod.yaml", saying("\"\\e[2J\"", text)).file("suite.yaml", suite);
    let project = project.file("template.yaml", manifest("ClusterWasmTemplate", "name: t", jinja));
    let project = project.file("named.yaml", manifest("WasmPolicy", "name: p", "  \"\\e[2J\": 1"));
    let test = ["-v -t", "-o json", "-o yaml", "-o github", "-o sarif", "-o junit"]
        .map(|flags| format!("test -f all.yaml -f pod.yaml {flags}"));
    let others = ["verify . -v -t", "render -f template.yaml -f pod.yaml", "test -f named.yaml"];
    for arguments in test.iter().map(String::as_str).chain(others) {
        // Through a pipe, standard error draws no progress.
        let shown = uncoloured(&on_terminal(&project, &format!("exec 3>&1; $W {arguments} 2>&1 >&3 | cat")));
        assert!(shown.contains("2J"), "{arguments}: {shown}");
        assert!(
            shown.chars().all(|character| !character.is_control() || "\n\t".contains(character)),
            "{arguments}: {shown:?}"
        );
    }
}

#[test]
fn long_work_draws_a_bar_on_standard_error_and_erases_it() {
    let endless =
        r#"package p violation[{"msg": "never"}] { r := numbers.range(1, 2000); r[a]; r[b]; r[c]; a + b + c < 0 }"#;
    let suite = "{apiVersion: test.gatekeeper.sh/v1alpha1, kind: Suite, tests: [{policy: all.yaml, \
        cases: [{object: pod.yaml, assertions: [{message: call-time}]}]}]}";
    let project =
        Project::of(&[&manifest("ClusterWasmPolicy", "name: p", &format!("  source: {{rego: '{endless}'}}"))]);
    let project = project.file("pod.yaml", pod("name: web")).file("suite.yaml", suite);
    for (verb, label, result) in
        [("test -f all.yaml -f pod.yaml", "Judging", "call-time"), ("verify .", "Verifying", "PASS")]
    {
        let line = format!("$W {verb} --limit call-time=1s");
        let shown = on_terminal(&project, &line);
        let (bar, after) = shown.rsplit_once("\x1b[2K").expect(&shown);
        assert!(bar.contains(&format!("{label} [")) && bar.contains("] 0/1"), "{shown:?}");
        assert!(after.contains(result) && !after.contains(label), "{shown:?}");
        assert!(!on_terminal(&project, &format!("{line} 2>errors")).contains(label));
        assert_eq!(std::fs::read_to_string(project.path("errors")).unwrap(), "");
    }
}

#[test]
fn a_reader_that_has_left_changes_no_exit_code() {
    let project = Project::of(&[&echo_policy("deny"), &saying("web", "no")]);
    for (arguments, code) in [("completions zsh", 0), ("new fresh --rego", 0), ("test -v -f all.yaml", 1)] {
        let (_, closed) = std::io::pipe().unwrap();
        let mut witgate = Command::new(env!("CARGO_BIN_EXE_witgate"));
        witgate
            .args(arguments.split(' '))
            .current_dir(project.path(""))
            .env("WITGATE_CACHE_DIR", project.path("cache"));
        witgate.stdin(Stdio::null()).stdout(closed.try_clone().unwrap()).stderr(closed);
        assert_eq!(witgate.status().unwrap().code(), Some(code), "{arguments}");
    }
}
