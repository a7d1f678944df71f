# ruff: noqa: RUF001
"""Pages and questions in other languages and scripts. The places are made up."""

from vlmfarm_engine.samples.builtin.topics import Topic

FOREIGN_TOPICS = {
    "calibration": (
        Topic(
            "Городской бассейн",
            "Посещения",
            ("Взрослые", "Дети", "Студенты"),
            (
                "Бассейн открыт каждый день с семи утра до десяти вечера.",
                "Перед плаванием необходимо принять душ и надеть шапочку.",
                "Занятия для начинающих проходят по вторникам и пятницам.",
                "Температура воды не опускается ниже двадцати семи градусов.",
            ),
        ),
        Topic(
            "駅前図書館のお知らせ",
            "利用者数",
            ("平日", "土曜日", "日曜日"),
            (
                "来月から開館時間を午後八時まで延長します。",
                "本は一人十冊まで、二週間借りることができます。",
                "三階の学習室は予約なしで利用できます。",
                "返却が遅れる場合は、電話で連絡してください。",
            ),
        ),
        Topic(
            "Wochenmarkt am Fluss",
            "Stände",
            ("Gemüse", "Käse", "Blumen"),
            (
                "Der Markt öffnet mittwochs und samstags um halb acht.",
                "Die meisten Händler kommen aus den umliegenden Dörfern.",
                "Wegen der Bauarbeiten bleibt die große Straße gesperrt.",
                "Bitte bringen Sie für Ihren Einkauf eigene Taschen mit.",
            ),
        ),
    ),
    "verification": (
        Topic(
            "Théâtre du Vieux Port",
            "Entrées",
            ("Comédie", "Opéra", "Danse"),
            (
                "La nouvelle saison commence à la fin du mois de septembre.",
                "Les élèves bénéficient d'une réduction sur présentation de leur carte.",
                "Les portes ferment dès le début de la représentation.",
                "Le café du théâtre reste ouvert après le spectacle.",
            ),
        ),
        Topic(
            "Δημοτικό Μουσείο",
            "Επισκέπτες",
            ("Άνοιξη", "Καλοκαίρι", "Χειμώνας"),
            (
                "Το μουσείο είναι ανοιχτό κάθε μέρα εκτός από τη Δευτέρα.",
                "Η είσοδος είναι δωρεάν για παιδιά και φοιτητές.",
                "Η νέα έκθεση παρουσιάζει αρχαία νομίσματα και αγγεία.",
                "Οι ξεναγήσεις διαρκούν περίπου μία ώρα.",
            ),
        ),
    ),
    "tuning": (
        Topic(
            "Escuela de Cocina",
            "Alumnos",
            ("Panadería", "Pescados", "Postres"),
            (
                "Las clases empiezan a las seis y duran dos horas.",
                "Cada alumno recibe un delantal y un cuaderno de recetas.",
                "Los ingredientes se compran por la mañana en el mercado.",
                "Al final del curso se celebra una cena con las familias.",
            ),
        ),
    ),
}

FOREIGN_QUESTIONS = {
    "calibration": (
        "请解释为什么天空是蓝色的，并举一个生活中的例子。",
        "¿Cómo se prepara una buena sopa de verduras? Explícalo paso a paso.",
        "لماذا يعد النوم مهما لصحة الإنسان؟",
        "पेड़ हमारे लिए क्यों ज़रूरी हैं? कुछ वाक्यों में बताइए।",
        "서울을 처음 방문하는 사람에게 하루 일정을 추천해 주세요.",
    ),
    "verification": ("请用几句话介绍一下茶的种类。", "Quais são as vantagens de viajar de comboio?"),
    "tuning": ("雨の日に家でできることを三つ教えてください。", "Perché le foglie cambiano colore in autunno?"),
}
