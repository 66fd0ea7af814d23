# Words and phrases that show what a prompt asks for. Among intents of one tier, the first match names it.
code:
  tier: 2
  words: ["```", code, coding, function, script, program, implement, refactor, debug, bug, compile, regex, regular expression,
    sql, query, python, javascript, typescript, java, rust, golang, c++, c#, bash, powershell, dockerfile, unit test, unit tests,
    stack trace, traceback, exception, segfault, algorithm, endpoint, terraform, css, html,
    코드, 코딩, 함수, 스크립트, 프로그램, 구현, 리팩터, 리팩토, 디버, 버그, 컴파일, 정규식, 정규 표현식, 쿼리, 파이썬, 자바, 알고리즘, 단위 테스트, 에러, 오류]
analysis:
  tier: 2
  words: [analyze, analyse, analysis, analyzing, analysing, compare, comparison, contrast, evaluate, evaluation, assess, assessment,
    review, critique, audit, investigate, diagnose, diagnosis, differential, interpret, correlate, root cause, pros and cons,
    trade-off, trade-offs, tradeoff, tradeoffs, implications, strengths and weaknesses, risks, impact, trends, versus, vs,
    분석, 비교, 평가, 검토, 비평, 조사, 진단, 감별, 해석, 원인, 장단점, 시사점, 영향, 위험, 리스크, 추세, 리뷰]
reasoning:
  tier: 2
  words: [why, prove, proof, derive, deduce, infer, solve, calculate, compute, estimate, probability, step by step, step-by-step,
    reasoning, justify, argue, puzzle, riddle, optimize, optimise, strategy, plan, design, architect, decide, recommend, prioritize,
    prioritise, what if, suppose, assuming, should i, should we, how would, how should, what would, figure out, work out, best way,
    왜, 증명, 유도, 추론, 풀어, 풀이, 계산, 구하, 구해, 추정, 확률, 단계별, 논리, 근거, 최적, 전략, 계획, 설계, 판단, 추천, 우선순위, 만약, 가정, 어떻게 해야]
creative:
  tier: 2
  words: [write, compose, draft, story, poem, haiku, sonnet, limerick, lyrics, essay, screenplay, slogan, tagline, brainstorm, imagine,
    invent, role-play, roleplay, come up with,
    작성, 창작, 소설, 시를, 시 한, 가사, 에세이, 수필, 동화, 대본, 시나리오, 슬로건, 광고 문구, 아이디어, 상상, 지어, 써 줘, 써줘, 써 주, 써주]
translation:
  tier: 1
  words: [translate, translation, how do you say, in english, into english, in korean, into korean, in french, into french, in german,
    into german, in spanish, into spanish, in japanese, into japanese, in chinese, into chinese,
    번역, 영어로, 한국어로, 우리말로, 일본어로, 중국어로, 프랑스어로, 독일어로, 스페인어로, 영작]
summary:
  tier: 1
  words: [summarize, summarise, summary, sum up, tl;dr, tldr, recap, condense, shorten, gist, key points, main points, in one sentence,
    요약, 간추, 줄여, 요점, 핵심만, 한 줄로, 한 문장으로]
question:
  tier: 1
  words: [what is, what's, what are, what was, what does, what year, what time, who is, who was, who wrote, who invented, when is,
    when was, when did, when does, where is, where are, which country, which city, how many, how much, how long, how far, how old,
    how tall, define, definition, meaning of, stand for, list,
    무엇, 뭐야, 뭐예요, 뭔가요, 뭐지, 무슨, 누구, 누가, 언제, 어디, 몇, 얼마, 뜻, 정의, 나열]
