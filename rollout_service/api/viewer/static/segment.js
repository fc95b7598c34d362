// The data of one segment: the text, turn, policy version and color of each token.

import { getVersions, getVersionSpans } from "./group_data.js";

const VERSION_COLOR_COUNT = 6;
/** The logprob at which the color saturates: a probability of about 1 in 150. */
export const MIN_COLOR_LOGPROB = -5;

/** A segment's per-token `arrays`, divided into `ranges`: the prompt, the turns and the bridges between them. */
export class SegmentModel {
  constructor(trajectory, segmentIndex, arrays) {
    Object.assign(this, arrays);
    this.length = arrays.token_ids.length;
    this.controls = new Set(arrays.controls);
    this.versionSpans = trajectory.segments[segmentIndex].versions;
    this.versions = getVersions(getVersionSpans(trajectory));
    this.ranges = [];
    let end = 0;
    const addContextRange = (rangeEnd) =>
      rangeEnd > end && this.ranges.push({ name: end ? "bridge" : "prompt", start: end, end: rangeEnd });
    for (const [turnIndex, turn] of trajectory.turns.entries()) {
      if (turn.segment !== segmentIndex) continue;
      addContextRange(turn.start);
      end = Math.min(turn.end, this.length);
      this.ranges.push({ name: `turn ${turnIndex}`, start: turn.start, end, sampled: true });
    }
    addContextRange(this.length);
  }

  getText(position) {
    return this.texts ? this.texts[position] : `${this.token_ids[position]} `;
  }

  getVersion(position) {
    return this.versionSpans.find((span) => span.start <= position && position < span.end)?.version;
  }

  findRangeIndex(position) {
    return this.ranges.findIndex((range) => position < range.end);
  }

  getVersionColor(version) {
    return `var(--version-${this.versions.indexOf(version) % VERSION_COLOR_COUNT})`;
  }

  /** Returns the CSS variables from which the stylesheet colors the sampled token at `position`, in every mode. */
  getTokenStyle(position) {
    const surprisal = Math.sqrt(Math.min(1, Math.max(0, this.logprobs[position] / MIN_COLOR_LOGPROB)));
    return {
      "--surprisal": `${Math.round(100 * surprisal)}%`,
      "--version": this.getVersionColor(this.getVersion(position)),
    };
  }

  /** Returns the sampled positions from `start` up to `end`, in ascending order of logprob. */
  sortPositionsByLogprob(start = 0, end = this.length) {
    const sampled = [];
    for (let position = start; position < end; position++) if (this.loss_mask[position]) sampled.push(position);
    return sampled.sort((a, b) => this.logprobs[a] - this.logprobs[b]);
  }
}
