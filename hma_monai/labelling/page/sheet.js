// The questions of one image. An answer is the reader's only once they have chosen it: a suggestion is just drawn.

import { $, element, percent, readerName, when } from "./dom.js";
import { showMap } from "./panes.js";

const isBinary = ({ options }) => options[0] === 1;
const inWords = (answer) =>
  answer === null ? "cannot tell" : typeof answer === "string" ? answer : answer ? "yes" : "no";
const choices = (question) => [...question.options, null];

export class Sheet {
  // Each question has `saved` and `chosen`, which are undefined without an answer and null for "cannot tell".
  constructor(questions) {
    this.questions = questions.map((question) => ({ ...question, chosen: question.saved }));
    this.isOneChoice = questions.length === 1 && !isBinary(questions[0]);
    $("questions").replaceChildren(...this.questions.map((question, place) => this.fieldset(question, place)));
    $("rest").hidden = !questions.some(isBinary);
    this.update();
  }

  get unanswered() {
    return this.questions.filter(({ chosen }) => chosen === undefined);
  }

  get isUnsaved() {
    return this.questions.some(({ chosen, saved }) => chosen !== saved);
  }

  get answers() {
    return Object.fromEntries(this.questions.map(({ name, chosen }) => [name, chosen]));
  }

  get description() {
    return this.questions.map(({ name, chosen }) => `${name} ${inWords(chosen)}`).join(", ");
  }

  choose(question, answer) {
    if (document.body.ariaBusy !== "true") question.chosen = answer;
    this.update();
  }

  pressDigit(digit, cannotTell) {
    const question = this.questions[this.isOneChoice ? 0 : (digit + 9) % 10];
    if (!question) return;
    const { options, chosen } = question;
    const next = this.isOneChoice
      ? options.find((each) => digitOf(question, each) === digit)
      : options[(options.indexOf(chosen) + 1) % options.length];
    if (cannotTell || next !== undefined) this.choose(question, cannotTell ? null : next);
    question.history.parentNode.scrollIntoView({ block: "nearest" });
  }

  acceptSuggestions() {
    for (const question of this.unanswered) this.choose(question, question.model?.answer);
  }

  answerOthersNo() {
    for (const question of this.unanswered.filter(isBinary)) this.choose(question, 0);
  }

  discard() {
    for (const question of this.questions) question.chosen = question.saved;
    this.update();
  }

  // For when the page no longer knows what the server holds.
  forgetSaved() {
    for (const question of this.questions) question.saved = undefined;
    this.update();
  }

  markSaved(reader) {
    for (const question of this.questions) {
      question.saved = question.chosen;
      const others = question.readings.filter(
        (each) => each.reader && each.reader.toLowerCase() !== reader.toLowerCase(),
      );
      question.readings = [...others, { reader, answer: question.saved, time: Date.now() }];
    }
    this.update();
  }

  update() {
    for (const question of this.questions) {
      const { chosen, saved, model, readings, inputs, history } = question;
      choices(question).forEach((answer, place) => {
        inputs[place].checked = answer === chosen;
        const own = chosen === saved ? "saved" : "unsaved";
        inputs[place].parentNode.className = answer === chosen ? own : answer === model?.answer ? "suggested" : "";
      });
      const lines = readings.map(
        ({ reader, answer, time, blind }) =>
          `${readerName(reader)}: ${inWords(answer)}${blind ? ", blind" : ""} (${when(time)})`,
      );
      history.textContent = lines.join("; ");
    }
    $("accept").disabled = !this.unanswered.some(({ model }) => model?.answer !== undefined);
    $("rest").disabled = !this.unanswered.some(isBinary);
  }

  fieldset(question, place) {
    const { name, model } = question;
    question.inputs = choices(question).map((answer) =>
      element("input", {
        type: "radio",
        name: `question-${place}`,
        ariaLabel: inWords(answer),
        onchange: () => this.choose(question, answer),
      }),
    );
    question.history = element("div", { className: "soft readings" });
    const options = choices(question).map((answer, index) => {
      const digit = this.isOneChoice && answer !== null && digitOf(question, answer);
      const share = model?.shares?.[index];
      const key = digit > 0 && digit < 10 && `${digit}` !== answer && element("kbd", {}, digit);
      return element(
        "label",
        {},
        question.inputs[index],
        key,
        ` ${inWords(answer)}`,
        share >= 0 && element("small", {}, percent(share)),
      );
    });
    const key = !this.isOneChoice && place < 10 && element("kbd", {}, (place + 1) % 10);
    const map =
      model?.map &&
      element("button", { ariaLabel: `Heat map for ${model.map}`, onclick: () => showMap(model.map) }, "heat map");
    if (map) map.dataset.map = model.map;
    const heading = element("div", { className: "heading" }, key, element("strong", {}, name), map);
    return element(
      "fieldset",
      { ariaLabel: name },
      heading,
      element("div", { className: "options" }, ...options),
      modelLine(question),
      question.history,
    );
  }
}

// A grade's key is the grade. Other classes count from 1.
function digitOf({ options }, answer) {
  return options.every((each) => /^\d$/.test(each)) ? Number(answer) : options.indexOf(answer) + 1;
}

function modelLine({ name, model }) {
  if (model?.abstained) return element("p", { className: "soft abstained" }, `The model abstains: ${model.abstained}.`);
  if (!model?.finding) return null;
  const { label, probability, threshold, positive } = model.finding;
  const meter = element("span", { className: "meter" });
  meter.style.setProperty("--share", `${100 * probability}%`);
  meter.style.setProperty("--threshold", `${100 * threshold}%`);
  const side = `${positive ? "above" : "below"} the screening threshold of ${percent(threshold)}`;
  const words = `${label === name ? "" : `${label} `}${percent(probability)}, ${side}`;
  const title = `Model uncertainty: ${model.uncertainty?.toFixed(3)} nats`;
  return element("p", { className: "soft finding", title }, meter, words);
}
