//! The page of `-o html`, in a real browser.

use serde_json::json;
use witgate_tests::Browser;

use super::{HOSTILE, NOTE};
use crate::support::mentions;

/// Tries to load an image, and gives the directive that refuses it.
const LOAD_IMAGE: &str = "return new Promise(resolve => {
    document.addEventListener('securitypolicyviolation', event => resolve(event.effectiveDirective));
    new Image().src = 'http://127.0.0.1:4444/status';
})";

async fn column(browser: &mut Browser, number: usize) -> Vec<String> {
    browser.texts(&format!("#rows td:nth-child({number})")).await
}

pub(super) async fn sorts_filters_and_keeps_text_as_text(page: &str, namesakes: &str, incomplete: &str) {
    let browser = &mut Browser::start().await;
    browser.open(page).await;
    assert_eq!(browser.texts("#totals dd").await, ["8", "5", "8", "2", "0", "0"]);
    assert_eq!(browser.texts("#policy-chart li").await, ["pinned4", "shop/quote1"]);
    assert_eq!(browser.texts("#place-chart li").await, ["blog3", "shop2"]);
    assert_eq!(browser.texts("#incomplete").await, [""; 0]);
    assert_eq!(column(browser, 4).await, ["3", "2", "1", "1", "1"]);

    let mut workloads = ["ConfigMap/hostile", "CronJob/nightly", "Deployment/web", "Deployment/web", "Pod/bare"];
    for direction in ["ascending", "descending"] {
        browser.click("//th/button[.='Workload']").await;
        assert_eq!(column(browser, 2).await, workloads);
        assert_eq!(browser.texts(&format!("[aria-sort={direction}]")).await, ["Workload"]);
        workloads.reverse();
    }
    browser.click("//select[@id='namespace']/option[.='shop']").await;
    assert_eq!(column(browser, 2).await, ["Deployment/web", "ConfigMap/hostile"]);
    browser.click("//tbody//button[.='Deployment/web']").await;
    assert_eq!(browser.texts(".message").await, ["app:1 is not pinned"; 3]);

    browser.click("//button[.='Clear']").await;
    assert_eq!(browser.texts("#shown").await, ["1–8 of 8"]);
    browser.type_into("//input", "<IMG onerror").await;
    assert_eq!(browser.texts(".message").await, [HOSTILE.replace('\u{1b}', r"\u{1b}")]);
    let state = "return [document.title, document.images.length, document.scripts.length, performance.getEntriesByType('resource').length]";
    assert_eq!(browser.evaluate(state).await, json!(["witgate report", 0, 2, 0]));
    assert_eq!(browser.evaluate(LOAD_IMAGE).await, "img-src");
    browser.type_into("//input", " absent").await;
    assert_eq!(browser.texts("#empty").await, ["No result matches the filters."]);
    assert_eq!(browser.texts("#note").await, [NOTE]);

    browser.open(namesakes).await;
    assert_eq!(browser.texts("#policy-chart li").await, ["ClusterWasmPolicy/seen1", "Seen/seen1"]);

    browser.open(incomplete).await;
    mentions(&browser.texts("#incomplete").await.concat(), &["This report is incomplete", "audit is switched off"]);
    assert_eq!(browser.texts("#empty").await, ["It is not known whether there are violations."]);
}
